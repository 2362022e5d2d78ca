"""Finding what to cut: the options, their costs and losses, and the choice among them."""

from collections.abc import Callable

from ..registry import Registry

Estimator = Callable[..., float]  # Takes features and labels.

ESTIMATORS: Registry[Estimator] = Registry(
    "estimators",
    "infoprune.metrics",
    {
        "energy": "energy:energy_distance",
        "fisher": "fisher:fisher_divergence",
        "shannon": "shannon:mutual_information",
        "energy-ped": "energy:published_energy_distance",
    },
)
