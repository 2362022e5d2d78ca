"""Which of a layer's input channels to drop, when the rest can stand in for them by ridge regression."""

import math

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


def elimination_errors(weight: Tensor, covariance: Tensor, slices: int) -> np.ndarray:
    """For each slice of the inputs, the output's squared error once it and all before it have gone.

    `weight` is `[outputs, inputs]`. Each round drops the slices whose loss the others make up best, as in
    Optimal Brain Surgeon (Hassibi and Stork, 1993), so the errors rise in the order of dropping.
    """
    inverse, width = torch.linalg.inv(covariance), len(covariance) // slices
    left, errors, total = np.arange(slices), np.zeros(slices), 0.0
    while len(left):
        own = inverse.view(len(left), width, len(left), width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        columns = weight.T.reshape(len(left), width, -1)
        alone = torch.linalg.solve(own, columns @ columns.mT).diagonal(dim1=1, dim2=2).sum(1).cpu().numpy()
        going, staying = np.split(np.argsort(alone, kind="stable"), [math.ceil(slices / _ROUNDS)])
        gone, kept = (
            torch.from_numpy(each[:, None] * width + np.arange(width)).flatten().to(weight.device)
            for each in (going, staying)
        )
        solved = torch.linalg.solve(
            inverse[gone][:, gone], torch.cat([weight[:, gone], inverse[kept][:, gone]]).T
        )
        joint = float((weight[:, gone].T * solved[:, : len(weight)]).sum())
        shares = np.cumsum(alone[going] + 1e-300)
        errors[left[going]] = total + joint * shares / shares[-1]
        stand_ins = solved[:, len(weight) :]
        weight = weight[:, kept] - weight[:, gone] @ stand_ins
        inverse = inverse[kept][:, kept] - inverse[kept][:, gone] @ stand_ins
        left, total = left[staying], total + joint
    return errors
