"""A run folder as it is read: its records, their checks and migrations, and its models."""

from typing import Any


def _return_logits(_model: Any, _args: Any, output: Any) -> Any:
    """A forward hook. Models that users have pickled look for it under this name."""
    from ..forward.outputs import main_output

    return main_output(output)
