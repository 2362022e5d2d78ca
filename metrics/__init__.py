"""Estimators of what features tell about a label: arrays in, one number out, higher means more."""

from .energy import energy_distance
from .fisher import fisher_divergence
from .shannon import mutual_information

__all__ = ["energy_distance", "fisher_divergence", "mutual_information"]
