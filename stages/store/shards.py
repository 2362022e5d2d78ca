"""The sharded tensors of a checkpoint. Each worker writes and reads its own part."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, empty

from infoprune.errors import RunError

from ..workers.group import Workers

_PLAIN = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "TensorProperties"),
        *("ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "float64", "float16", "bfloat16"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def save(tensors: dict[str, Tensor], folder: Path, workers: Workers) -> None:
    try:
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), process_group=workers.control)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise RunError(f"Could not write {folder}: {cause}. Nothing saved earlier is lost.") from cause


def load(folder: Path, workers: Workers) -> dict[str, Tensor]:
    """Sharded over these workers, however many have written them."""
    reader, tensors = _Reader(folder), dict[str, Tensor]()
    group: Any = workers.model_group or torch.distributed.group.WORLD
    mesh = DeviceMesh.from_group(group, workers.device.type) if workers.count > 1 else None
    for name, facts in reader.read_metadata().state_dict_metadata.items():
        size, kind = facts.size, facts.properties.dtype
        tensors[name] = (
            empty(size, dtype=kind, device_mesh=mesh, placements=[Shard(0)])
            if mesh
            else torch.empty(size, dtype=kind)
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # One worker needs no group.
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


class _Reader(dcp.FileSystemReader):
    """The index is a pickle, and a run folder may be someone else's."""

    def read_metadata(self, *_args: Any, **_options: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, ()):
            raise RunError(f"A checkpoint's index names {module}.{name}. Delete the stage's progress folder.")
        return super().find_class(module, name)
