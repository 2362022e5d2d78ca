"""PyTorch itself, which serves the module as it is."""

from functools import partial

from ..forward.inputs import call
from . import Runtime

EAGER = Runtime(
    "PyTorch", lambda model, _inputs, _metadata: model, lambda model, _threads: partial(call, model)
)
