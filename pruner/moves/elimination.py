"""Which of a layer's input channels to drop, when the rest can stand in for them by ridge regression."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_RIDGE = 1e-2  # As a share of each channel's variance.
_ROUNDS = 24


def regularised(covariance: Tensor, rows: int) -> Tensor:
    """With few rows for each channel, their correlations are trusted less."""
    variances = covariance.diagonal().clamp(min=0)
    ridge = (_RIDGE + 0.1 * len(covariance) / rows) * variances + 1e-5 * variances.mean() + 1e-30
    return covariance + ridge.diag()


class Reading(NamedTuple):
    """How one layer takes the channels, which are in the order of their slices."""

    weight: Tensor  # `[outputs, channels]`
    inverse: Tensor  # Their block of the inverse covariance of all that the layer reads.

    def errors_alone(self, slices: int) -> np.ndarray:
        width = len(self.inverse) // slices
        own = self.inverse.reshape(slices, width, slices, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        columns = self.weight.T.reshape(slices, width, -1)
        return torch.linalg.solve(own, columns @ columns.mT).diagonal(dim1=1, dim2=2).sum(1).cpu().numpy()

    def without(self, going: np.ndarray, staying: np.ndarray) -> tuple["Reading", float]:
        """The reading once the staying slices stand in for the going ones, and the error that this adds."""
        (weight, inverse), width = self, len(self.inverse) // (len(going) + len(staying))
        gone, kept = (
            torch.from_numpy(each[:, None] * width + np.arange(width)).flatten().to(weight.device)
            for each in (going, staying)
        )
        crossing = inverse[kept[:, None], gone]
        solved = torch.linalg.solve(inverse[gone[:, None], gone], torch.cat([weight[:, gone], crossing]).T)
        error, stand_ins = (weight[:, gone].T * solved[:, : len(weight)]).sum(), solved[:, len(weight) :]
        weight = weight[:, kept].addmm_(weight[:, gone], stand_ins, alpha=-1)
        inverse = inverse[kept[:, None], kept].addmm_(crossing, stand_ins, alpha=-1)
        return Reading(weight, inverse), float(error)


def elimination_errors(readings: Sequence[Reading], slices: int) -> np.ndarray:
    """For each slice of the channels, the readers' squared error once it and all before it have gone.

    Each round drops the slices whose loss the others make up best, as in Optimal Brain Surgeon
    (Hassibi and Stork, 1993), so the errors rise in the order of dropping.
    """
    left, errors, total = np.arange(slices), np.zeros(slices), 0.0
    while len(left):
        alone = np.sum([each.errors_alone(len(left)) for each in readings], 0).astype(float)
        going, staying = np.split(np.argsort(alone, kind="stable"), [math.ceil(slices / _ROUNDS)])
        readings, added = zip(*(each.without(going, staying) for each in readings), strict=True)
        shares = np.cumsum(alone[going] + 1e-300)
        errors[left[going]] = total + sum(added) * shares / shares[-1]
        left, total = left[staying], total + sum(added)
    return errors
