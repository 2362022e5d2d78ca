"""A student need not compute the first layers that it has in common with its teacher."""

from contextlib import AbstractContextManager
from itertools import takewhile

import torch
from torch import Tensor, nn

from infoprune.errors import raise_if_out_of_memory
from infoprune.forward.inputs import first_tensor
from infoprune.forward.intercepting import standing_in, watching
from infoprune.language.head import states_of, trial_ids
from infoprune.language.layout import layer_paths
from infoprune.language.notes import own_ids

from ..workers.parallel import is_shard


def skipping(model: nn.Module, paths: list[str], stream: Tensor) -> AbstractContextManager[None]:
    """These first layers give the stream that would leave the last of them."""
    return standing_in(model, dict.fromkeys(paths, lambda *_, **__: stream))


@torch.no_grad()
def shared_layers(student: nn.Module, teacher: nn.Module) -> list[str]:
    """The student's first layers that do not train, if the teacher's can stand in for them."""

    def is_fixed(path: str) -> bool:
        weights = student.get_submodule(path).parameters()
        return not any(each.requires_grad or is_shard(each) for each in weights)

    if not (paths := list(takewhile(is_fixed, layer_paths(student)))):
        return []
    with watching(teacher, paths[-1:], lambda _, output: first_tensor(output)) as seen:
        states_of(teacher, ids := trial_ids(teacher))
    expected = states_of(student, ids := own_ids(student, ids))
    try:
        with skipping(student, paths, seen[paths[-1]]):
            return paths if torch.equal(states_of(student, ids), expected) else []
    except Exception as error:  # Some models' layers pass on more than the stream, such as their keys.
        raise_if_out_of_memory(error)
        return []
