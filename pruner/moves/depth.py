"""Removing whole units."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ..errors import InputError, first_line, raise_if_out_of_memory, suggestion
from ..forward.inputs import varied_pair
from ..forward.modes import measuring
from ..forward.outputs import agree, output_for
from ..structure.branches import Branch, Cost
from ..structure.recording import UnrecordableError
from ..structure.surgery import cut_out
from ..structure.taps import masked
from ..structure.training_pass import check_training
from .move import Effect, Move, Trial


class Depth(Move):
    """The only level is 0: nothing of the unit is left."""

    interacts = True

    def candidates(self) -> dict[str, str | None]:
        """Tries every removal, in two halves so that each unit also has to survive its block's other one."""
        seen: Counter[str] = Counter()
        halves: list[list[Branch]] = [[], []]
        for branch in self.structure.branches.values():
            if branch.reason is None:
                halves[seen[branch.owner.path] % 2].append(branch)
                seen[branch.owner.path] += 1
        for half in halves:
            self._mark_failures(half)
        return {name: branch.reason for name, branch in self.structure.branches.items()}

    def levels(self, name: str) -> list[int]:
        return [0]

    def full_level(self, name: str) -> int:
        return 1

    def effect(self, name: str, level: int) -> Effect:
        branch = self.structure.branches[name]
        sliced = {each.op: 1 - len(each.channels) / each.width for each in branch.readers}
        return {**sliced, **dict.fromkeys(branch.ops, 0.0)}

    def saving(self, names: Sequence[str]) -> Cost:
        return self.structure.saving(names)

    @contextmanager
    def tried(self, name: str, level: int = 0) -> Iterator[Trial]:
        branch, head = self.structure.branches[name], self.structure.graph.head
        with masked(self.model, [branch]):
            unread = (
                channel for each in branch.readers if each.op.module == head for channel in each.channels
            )
            yield Trial(self.model, frozenset(unread))

    def apply(self, changes: Iterable[str]) -> nn.Module:
        return cut_out(self.model, self.structure, self._branches(list(changes)), self.example)

    def apply_checked(self, changes: Iterable[str]) -> nn.Module:
        """As `apply`, and compared with the original with these units silenced."""
        branches = self._branches(names := list(changes))
        try:
            return self._checked_cut(branches)
        except UnrecordableError as error:
            self._mark_failures(branches)
            self._branches(names)  # Names the culprit, if one unit is to blame.
            raise InputError(f"This set of units cannot be removed: {error}.") from error

    def _branches(self, names: Sequence[str]) -> list[Branch]:
        known = self.structure.branches
        for name in names:
            if name not in known:
                raise InputError(f"The model has no unit {name!r}.{suggestion(name, known)}")
            if known[name].reason:
                raise InputError(f"{name} cannot be removed: {known[name].reason}.")
        return [known[name] for name in dict.fromkeys(names)]

    def _mark_failures(self, branches: list[Branch]) -> None:
        """Bisect down to the branches whose removal fails, and give them the reason."""
        if not branches:
            return
        try:
            self._checked_cut(branches)
        except UnrecordableError as error:
            if len(branches) == 1:
                branches[0].reason = str(error)
            else:
                self._mark_failures(branches[: len(branches) // 2])
                self._mark_failures(branches[len(branches) // 2 :])

    def _checked_cut(self, branches: list[Branch]) -> nn.Module:
        pair = varied_pair(self.example)
        with measuring(self.model), masked(self.model, branches):
            expected = output_for(self.model, pair)
        if not expected.isfinite().all():
            raise InputError("The model's output holds NaN or infinite values. Check its weights.")
        try:
            pruned = cut_out(self.model, self.structure, branches, self.example)
            with measuring(pruned):
                actual = output_for(pruned, pair)
        except UnrecordableError:
            raise
        except Exception as error:  # The user's own code ran here, and may raise anything.
            raise_if_out_of_memory(error)
            cause = first_line(error.__cause__ or error)
            raise UnrecordableError(f"the model fails without it ({cause})") from error
        if not agree(actual, expected):
            raise UnrecordableError("the model without it differs from the model with its output silenced")
        check_training(self.model, pruned, self.structure.graph, self.example)
        return pruned
