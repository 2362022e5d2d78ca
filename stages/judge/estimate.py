"""What each stage has lost, estimated from all the stages at once. Arrays in, numbers out.

One stage's measured loss is noisy, since it is the small difference of many gains and losses. How far the
stage has diverged from the starting model is far steadier. So the loss is predicted by a curve that rises
with the divergence, and the measurements correct that curve as far as their number warrants. The correction
is a Gaussian process, observed with the covariance of the samples, which holds the luck that stages share.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

_DOUBT = 0.25  # Of the share s of the divergence that is expected to be loss, in units of √(s (1 − s)).
_OWN_PART = 0.1  # Of a stage's departure from the curve, which stages of like divergence do not share.
_WIDTHS, _ODDS = np.array([1, 3, 9]), np.array([0.9, 0.08, 0.02])  # The doubt may itself be too small.
_SMOOTHING_BIAS = 0.06  # Of the divergence: how far the smoothed metric's loss may be from the metric's.


@dataclass(frozen=True)
class Prediction:
    """Of each stage's loss, before the measured losses are looked at."""

    divergence: np.ndarray
    loss: np.ndarray
    doubt: np.ndarray  # Its standard deviation.


def from_samples(quality: np.ndarray, smoothed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The loss of each stage after the first, and its standard error, from `[stages, samples]` of points.

    The divergence is the mean change of a sample's points, for better or worse. While that is small beside
    the starting model's error, gains and losses nearly cancel. A model with no error can only lose.
    """
    lost, smooth = quality[0] - quality[1:], smoothed[0] - smoothed[1:]
    noise, divergence = (lost - smooth).var(1) / lost.shape[1], abs(smooth).mean(1)
    trust = noise / (noise + (_SMOOTHING_BIAS * divergence) ** 2 + 1e-30)
    share = divergence / (divergence + max(0, 100 - smoothed[0].mean()) + 1e-30)
    predicted = Prediction(divergence, share * divergence, _DOUBT * np.sqrt(share * (1 - share)) * divergence)
    return _corrected(predicted, lost + trust[:, None] * (smooth - lost))


def from_parts(quality: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same from a metric on a few parts of the data, and `[stages, samples, values]` of outputs.

    The divergence is the outputs' squared change. A small change costs any smooth metric a multiple of that.
    """
    lost, divergence = quality[0] - quality[1:], np.square(outputs[1:] - outputs[0])
    divergence = divergence.reshape(len(lost), -1).mean(1)
    variance = lost.var(1) / lost.shape[1] + lost.mean(1) ** 2 + 1e-30
    slope = (divergence * lost.mean(1) / variance).sum() / ((divergence**2 / variance).sum() + 1e-30)
    loss = max(0, slope) * divergence
    return _corrected(Prediction(divergence, loss, np.sqrt(variance) / 2), lost)


def _corrected(predicted: Prediction, lost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    unit = abs(lost).max() or 1
    (stages, count), lost, doubt = lost.shape, lost / unit, predicted.doubt / unit
    surprise, own = lost.mean(1) - predicted.loss / unit, np.eye(stages)
    # Few samples change, so their covariance is itself noisy, and is drawn towards its diagonal.
    noise = np.cov(lost).reshape(stages, stages) / count * (0.8 + 0.2 * own) + 1e-14 * own
    places = np.log(predicted.divergence + 1e-30)
    alike = (1 - _OWN_PART) * np.exp(-abs(places - places[:, None])) + _OWN_PART * own
    prior = _WIDTHS[:, None, None] ** 2 * alike * np.outer(doubt, doubt)
    inverse = np.linalg.inv(prior + noise)
    fits = np.linalg.slogdet(inverse)[1] - surprise @ inverse @ surprise
    weights, gains = softmax(np.log(_ODDS) + fits / 2), prior @ inverse
    corrections, variances = gains @ surprise, np.diagonal(gains @ noise, axis1=1, axis2=2)
    correction = weights @ corrections
    variance = weights @ (variances + (corrections - correction) ** 2)
    return predicted.loss + unit * correction, unit * np.sqrt(variance.clip(0))
