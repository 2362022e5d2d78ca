"""The tensors that `--weights` names, from a file or a URL."""

import hashlib
from pathlib import Path

import filelock
import torch

from infoprune.errors import InputError, first_line
from infoprune.sources.weights import State, read_weights


def read_state(weights: str, allow_pickle: bool, home: Path) -> State:
    path = Path(weights)
    if "://" in weights:
        path = home / "weights" / hashlib.sha256(weights.encode()).hexdigest()[:16]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    torch.hub.download_url_to_file(weights, str(path), progress=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Could not download {weights} ({first_line(error)}).") from error
    try:
        return read_weights(path, allow_pickle)
    except InputError:
        if "://" in weights:
            path.unlink()  # Perhaps an error page or half a file: fetch it again next time.
        raise
