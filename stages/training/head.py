"""Fitting a new head to frozen features, so that fine-tuning starts from sensible gradients."""

import copy
import warnings

import numpy as np
import torch
from torch import nn

from infoprune.inference import chunk_size, to_fastest_layout
from infoprune.modules import measuring

from ..chance import Draw, generator
from ..evaluation import over_images
from ..job import Job

_IMAGES_PER_CLASS = 50


def fit_head(job: Job, model: nn.Module) -> None:
    """Logistic regression on the last linear layer's input. Other heads are left to fine-tuning."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    path, feed = job.structure.graph.head, job.feeds["train"]
    if path is None or not isinstance(head := model.get_submodule(path), nn.Linear):
        return
    order = generator(job.config.seed, Draw.REFIT, 0).permutation(len(feed))
    chosen = np.concatenate(
        [order[feed.labels[order] == label][:_IMAGES_PER_CLASS] for label in range(head.out_features)]
    )
    body, inputs = copy.deepcopy(model), []
    body.get_submodule(path).register_forward_pre_hook(lambda _, args: inputs.append(args[0]))

    def features_of(images: torch.Tensor) -> torch.Tensor:
        body(images)
        return inputs.pop()

    layout, chunk = to_fastest_layout(body, job.example), chunk_size(job.structure.graph, feed.device)
    with measuring(body):
        features = over_images(
            features_of, head.in_features, feed, chosen, chunk, layout, job.workers, "New head"
        )
    mean, spread = features.mean(0), max(float((features - features.mean(0)).std()), 1e-12)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        fitted = LogisticRegression(C=0.05, max_iter=200).fit((features - mean) / spread, feed.labels[chosen])
    weight, bias = fitted.coef_ / spread, fitted.intercept_ - fitted.coef_ @ mean / spread
    if len(fitted.classes_) == 2:  # scikit-learn gives one row, for the difference of the two logits.
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    with torch.no_grad():
        head.weight[fitted.classes_] = torch.from_numpy(weight).to(head.weight)
        if head.bias is not None:
            head.bias[fitted.classes_] = torch.from_numpy(bias).to(head.bias)
    job.workers.copy_from_first(model)
