"""Finding a model's units, and removing them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from .errors import InputError, first_line, suggestion
from .modules import agree, logits_of, measuring, varied_pair
from .structure.branches import Branch, Structure
from .structure.discovery import analyse
from .structure.recording import UnrecordableError
from .structure.surgery import cut_out
from .structure.taps import masked


@dataclass(frozen=True)
class Unit:
    """A branch that a skip connection goes around.

    Attributes:
        name: The block's module path, with a suffix where a block has several units.
        macs: Multiply-accumulates per image that removing only this unit saves.
        params: Parameters that removing only this unit saves.
        removable: Whether `remove_units` accepts it.
        reason: Why not, or None.
    """

    name: str
    macs: int
    params: int
    removable: bool
    reason: str | None


def find_units(model: nn.Module, example: Tensor) -> list[Unit]:
    """The model's units in forward order. `example` is a batch of images that the model accepts."""
    return checked_units(model, analyse(model, example), example)


def remove_units(model: nn.Module, names: Iterable[str], example: Tensor) -> nn.Module:
    """A smaller, trainable copy of `model`, checked against the original with these units silenced."""
    structure = analyse(model, example)
    branches = branches_named(structure, [names] if isinstance(names, str) else names)
    try:
        return _checked_cut(model, structure, branches, example)
    except UnrecordableError as error:
        _mark_failures(model, structure, branches, example)
        culprit = next((branch for branch in branches if branch.reason), None)
        name, reason = (culprit.name, culprit.reason) if culprit else ("This set of units", str(error))
        raise InputError(f"{name} cannot be removed: {reason}.") from error


def branches_named(structure: Structure, names: Iterable[str]) -> list[Branch]:
    branches = []
    for name in dict.fromkeys(names):
        if name not in structure.branches:
            raise InputError(f"The model has no unit {name!r}.{suggestion(name, structure.branches)}")
        if reason := structure.branches[name].reason:
            raise InputError(f"{name} cannot be removed: {reason}.")
        branches.append(structure.branches[name])
    return branches


def checked_units(model: nn.Module, structure: Structure, example: Tensor) -> list[Unit]:
    """Try every removal, in two halves so that each unit also has to survive its block's other one."""
    seen: Counter[str] = Counter()
    halves: list[list[Branch]] = [[], []]
    for branch in structure.branches.values():
        if branch.reason is None:
            halves[seen[branch.owner.path] % 2].append(branch)
            seen[branch.owner.path] += 1
    for half in halves:
        _mark_failures(model, structure, half, example)
    return [
        Unit(name, *structure.saving([name]), branch.reason is None, branch.reason)
        for name, branch in structure.branches.items()
    ]


def _mark_failures(model: nn.Module, structure: Structure, branches: list[Branch], example: Tensor) -> None:
    """Bisect down to the branches whose removal fails, and give them the reason."""
    if not branches:
        return
    try:
        _checked_cut(model, structure, branches, example)
    except UnrecordableError as error:
        if len(branches) == 1:
            branches[0].reason = str(error)
        else:
            _mark_failures(model, structure, branches[: len(branches) // 2], example)
            _mark_failures(model, structure, branches[len(branches) // 2 :], example)


def _checked_cut(
    model: nn.Module, structure: Structure, branches: list[Branch], example: Tensor
) -> nn.Module:
    pair = varied_pair(example)
    with measuring(model), masked(model, branches):
        expected = logits_of(model(pair.clone()))
    if not expected.isfinite().all():
        raise InputError("The model's output holds NaN or infinite values. Check its weights.")
    try:
        pruned = cut_out(model, structure, branches, example)
        with measuring(pruned):
            actual = logits_of(pruned(pair.clone()))
    except (UnrecordableError, MemoryError):
        raise
    except Exception as error:  # The user's own code ran here, and may raise anything.
        raise UnrecordableError(
            f"the model fails without it ({first_line(error.__cause__ or error)})"
        ) from error
    if not agree(actual, expected):
        raise UnrecordableError("the model without it differs from the model with its output silenced")
    return pruned
