"""Fitting a new head to frozen features, so that fine-tuning starts from sensible gradients."""

import warnings

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import Inputs, call
from infoprune.forward.modes import head_inputs
from infoprune.structure.graph import Graph

from ..data.feed import Feed
from ..tasks.evaluation import Forward, over_samples
from ..workers.group import Workers
from ..workers.seeds import Draw, generator

_PER_CLASS = 50


def fit_head(
    model: nn.Module, graph: Graph, feed: Feed, seed: int, workers: Workers, per_class: int = _PER_CLASS
) -> None:
    """Logistic regression on the last linear layer's input. Other heads are left to fine-tuning."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    if graph.head is None or not isinstance(head := model.get_submodule(graph.head), nn.Linear):
        return
    order = generator(seed, Draw.REFIT, 0).permutation(len(feed))
    chosen = np.concatenate(
        [order[feed.labels[order] == label][:per_class] for label in range(head.out_features)]
    )
    body = Frozen(model, graph, feed.example(), fold=False)

    def features_of(inputs: Inputs) -> Tensor:
        with head_inputs(body.model, graph.head) as seen:
            call(body.model, inputs)
        return seen[-1]

    features = over_samples(Forward(features_of, body.chunk, body.layout), feed, chosen, workers, "New head")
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
    workers.copy_from_first(model)
