"""Unfinished work of one kind, saved as the last two checkpoints, each named with its checksum."""

import secrets
import shutil
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from infoprune.errors import InputError
from infoprune.forward.inputs import map_tensors
from infoprune.runs.reader import file_checksum

from ..console import warn
from ..workers.group import Workers
from ..workers.parallel import is_shard, whole
from .atomic import PARTIAL, write_atomically

_DIGITS = 16
_SHARDS = "shards"  # In a checkpoint: the checksum of each file beside it. It also marks a tensor in those.


class Checkpoints:
    def __init__(self, directory: Path, kind: str, workers: Workers) -> None:
        self.directory, self.kind, self.workers = directory, kind, workers

    def save(self, position: int, state: dict[str, Any]) -> None:
        """All workers call this together."""
        name = f"{self.kind}-{position:09d}"
        if self.workers.count > 1 and any(map(is_shard, pytree.tree_leaves(state))):
            state = (
                self._with_shards_apart(name, state)
                if self._is_shared
                else map_tensors(self._gathered, state)
            )
        if not self.workers.is_first:
            return

        def named(digest: str) -> Path:
            return self.directory / f"{name}-{digest[:_DIGITS]}.pt"

        path = named(write_atomically(self.directory / name, partial(torch.save, state), named))
        kept = [*[other for other in self._paths() if other.name < name][-1:], path]
        for other in set(self._paths()) - set(kept):
            other.unlink()
        for folder in set(self.directory.glob(f"{_SHARDS}-{self.kind}-*")) - set(map(_shards_of, kept)):
            shutil.rmtree(folder, ignore_errors=True)

    def latest(self) -> dict[str, Any] | None:
        """Other workers get its tensors one by one, since a large model's do not fit in one message."""
        workers = self.workers
        if (path := workers.on_first(self._latest_intact)) is None:
            return None
        state = torch.load(path, "cpu", weights_only=True) if workers.is_first else None
        if workers.count > 1:
            outline = workers.on_first(lambda: map_tensors(lambda _: torch.empty(0), state))
            state = map_tensors(partial(workers.from_one, 0), state or outline)
        assert state is not None
        if not state.pop(_SHARDS, None):
            return state
        if not self._is_shared:
            raise InputError(f"{path} is sharded, so every worker needs to see its folder. Share that.")
        from . import shards

        tensors = shards.load(_shards_of(path), workers)
        return pytree.tree_map_only(str, lambda each: tensors.get(each, each), state)

    @cached_property
    def _is_shared(self) -> bool:
        """Whether every worker sees the folder that the first one writes to."""
        workers = self.workers
        if workers.count == 1:
            return True
        sign = self.directory / f".{workers.on_first(secrets.token_hex)}{PARTIAL}"
        workers.on_first(lambda: write_atomically(sign, b""))
        is_hidden = workers.agree(not sign.exists())[1]
        workers.on_first(sign.unlink)
        return not is_hidden

    def _gathered(self, tensor: Tensor) -> Tensor:
        tensor = whole(tensor)
        return tensor.cpu() if self.workers.is_first else torch.empty(0)

    def _with_shards_apart(self, name: str, state: dict[str, Any]) -> dict[str, Any]:
        from . import shards

        tensors, folder, workers = dict[str, Tensor](), self.directory / f"{_SHARDS}-{name}", self.workers

        def marked(tensor: Tensor) -> Any:
            if not is_shard(tensor):
                return tensor
            tensors[key := f"{_SHARDS}/{len(tensors)}"] = tensor
            return key

        state = map_tensors(marked, state)
        workers.on_first(lambda: shutil.rmtree(folder, ignore_errors=True))
        shards.save(tensors, folder, workers)
        paths = [*folder.glob(f"__{workers.rank}_*"), *([folder / ".metadata"] if workers.is_first else [])]
        own = {each.name: file_checksum(each) for each in paths}
        return state | {
            _SHARDS: {n: v for rank in range(workers.count) for n, v in workers.from_one(rank, own).items()}
        }

    def _latest_intact(self) -> Path | None:
        paths = self._paths()
        while paths:
            path = paths.pop()
            if path.stem.endswith(file_checksum(path)[:_DIGITS]) and _has_its_shards(path):
                return path
            instead = "the checkpoint before it" if paths else f"the start of this stage's {self.kind}"
            warn(f"{path} is damaged. Going on from {instead}.")
            path.unlink()
        return None

    def _paths(self) -> list[Path]:
        return sorted(self.directory.glob(f"{self.kind}-*.pt"))


def _shards_of(path: Path) -> Path:
    return path.with_name(f"{_SHARDS}-{path.stem.rpartition('-')[0]}")


def _has_its_shards(path: Path) -> bool:
    listed = torch.load(path, "cpu", weights_only=True, mmap=True).get(_SHARDS, {})
    files = {_shards_of(path) / Path(name).name: digest for name, digest in listed.items()}
    return all(each.is_file() and file_checksum(each) == digest for each, digest in files.items())
