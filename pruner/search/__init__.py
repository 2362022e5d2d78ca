"""Finding what to cut: scores, and the rules that choose by them."""

from collections.abc import Callable

from ..table import Table

Estimator = Callable[..., float]  # Takes features and labels.

ESTIMATORS: Table[Estimator] = Table(
    "infoprune.metrics",
    {
        "energy": "energy:energy_distance",
        "fisher": "fisher:fisher_divergence",
        "shannon": "shannon:mutual_information",
        "energy-ped": "energy:published_energy_distance",
    },
)
