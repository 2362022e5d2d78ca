"""Fitting a new head to frozen features, so that fine-tuning starts from sensible gradients."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import Inputs, call
from infoprune.forward.modes import head_inputs
from infoprune.structure.graph import Graph

from ..data.feed import Feed
from ..data.splits import JUDGEMENT, Tagged
from ..tasks.evaluation import Forward, over_samples
from ..workers.group import Workers
from ..workers.seeds import Draw, generator

_PER_CLASS = 50
_AS_CLASSES = 20  # Labels of other kinds get the samples of this many classes.
_TAGGER_NORM = 0.6  # The largest mean length of a tag's weights: about that of a random head on BERT.
_TAGGER_STEPS = 100  # In fewer, the layers below cannot make up for so small a head.


def fit_head(
    model: nn.Module,
    graph: Graph,
    feed: Feed,
    seed: int,
    workers: Workers,
    per_class: int = _PER_CLASS,
    steps: float = math.inf,
) -> None:
    """Logistic or ridge regression on the last linear layer's input. Other heads are left to fine-tuning.

    `steps` are the fewest of the fine-tuning that follows.
    """
    if graph.head is None or not isinstance(head := model.get_submodule(graph.head), nn.Linear):
        return
    order = generator(seed, Draw.REFIT, 0).permutation(len(feed))
    chosen = order[: _AS_CLASSES * per_class]
    if feed.split.targets is None:
        chosen = np.concatenate(
            [order[feed.labels[order] == n][:per_class] for n in range(head.out_features)]
        )
    body, labels = Frozen(model, graph, feed.example(), fold=False), feed.targets[chosen]

    def features_of(inputs: Inputs) -> Tensor:
        with torch.no_grad(), head_inputs(body.model, graph.head) as seen:
            call(body.model, inputs)
        return seen[-1]

    if is_tagger := isinstance(labels[0], Tagged):
        chosen = chosen[feed.by_length(chosen)]
        parts = np.split(chosen, range(body.chunk, len(chosen), body.chunk))
        words = [Tagged.joined(feed.targets[part]) for part in parts]
        rows = [features_of(feed.batch(part)[0])[*own[:2]] for part, own in zip(parts, words, strict=True)]
        features, labels = torch.cat(rows).cpu().double().numpy(), np.hstack(words)[2]
    elif labels.dtype != object:
        forward = Forward(features_of, body.chunk, body.layout)
        features = over_samples(forward, feed, chosen, workers, "New head")
        labels = labels["relevance"][:, None] > 0 if labels.dtype == JUDGEMENT else labels
    else:
        return
    mean, spread = features.mean(0), max(float((features - features.mean(0)).std()), 1e-12)
    weight, bias = _fitted((features - mean) / spread, labels, head.out_features)
    if labels.dtype.kind == "f" and steps:
        # Larger weights magnify the first steps of the layers below, which then undo the fit.
        sizes = np.linalg.norm(weight / spread, axis=1) / labels.std(0).clip(1e-12)
        weight = weight / sizes.clip(1)[:, None]
    if is_tagger and steps >= _TAGGER_STEPS:
        # A head that is sure from the start asks little of the layers below, which then find fewer names.
        excess = max(1.0, np.linalg.norm(weight / spread, axis=1).mean() / _TAGGER_NORM)
        weight, bias = weight / excess, bias / excess
    with torch.no_grad():
        head.weight.copy_(torch.from_numpy(weight / spread))
        if head.bias is not None:
            head.bias.copy_(torch.from_numpy(bias - weight @ mean / spread))
    workers.copy_from_first(model)


def _fitted(features: np.ndarray, labels: np.ndarray, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Give weight and bias for class numbers, for a column of flags for each output, or for scores."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, RidgeCV

    if labels.dtype.kind == "f":
        ridge = RidgeCV(np.logspace(0, 5, 6)).fit(features, labels)
        return ridge.coef_.reshape(outputs, -1), ridge.intercept_
    weight, bias = np.zeros((outputs, features.shape[1])), np.zeros(outputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        logistic = LogisticRegression(C=0.05, max_iter=200)
        if labels.ndim == 2:
            bias = np.log((labels.sum(0) + 1) / ((~labels).sum(0) + 1))
            for n in np.flatnonzero(labels.any(0) & ~labels.all(0)):
                logistic.fit(features, labels[:, n])
                weight[n], bias[n] = logistic.coef_[0], logistic.intercept_[0]
        elif len(np.unique(labels)) > 1:
            present = logistic.fit(features, labels).classes_
            # Of two classes, scikit-learn gives one row, for the difference of their logits.
            signs = np.array([-0.5, 0.5]) if len(present) == 2 else np.ones(1)
            weight[present], bias[present] = signs[:, None] * logistic.coef_, signs * logistic.intercept_
    return weight, bias
