"""The settings of the processes that share a run."""

from pydantic.types import PositiveFloat, PositiveInt

from ..config.fields import Component, setting


class WorkersConfig(Component):
    """workers"""

    device: str = setting("auto", None, "cpu, cuda or cuda:N")
    nproc: PositiveInt = setting(1, None, "worker processes on this machine")
    timeout: PositiveFloat = setting(600.0, None, "seconds to wait for a stalled worker")
