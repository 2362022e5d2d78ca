"""What the user has allowed by naming it themselves. A run folder may be anyone's, and grants nothing.

Each grant is an empty file in the user's state folder, named by a hash of what it allows.
"""

import hashlib
import os
import shlex
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from infoprune.errors import InputError

from ..console import say
from .forms import DEFAULTS, flag
from .settings import Config
from .urls import STORED, Url

_CODE = ("model", "architecture")


def granted(config: Config, named: Collection[str]) -> Config:
    """Record the grants of the settings that the user `named`, and keep the others to what was granted."""
    source, data_dir = config.source, config.dataset.data_dir
    needs = {name: _code(getattr(source, name)) for name in _CODE} | {
        "allow_pickle": f"unpickle {_content(source.weights or '')}" if source.allow_pickle else None,
        "data_dir": data_dir and f"write {data_dir}",
    }
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "infoprune", "grants")
    for name, need in needs.items():
        grant = home / hashlib.sha256(ascii(need).encode()).hexdigest()
        if need and need in map(needs.get, named):
            with suppress(OSError):  # Then `resume` asks for the flag.
                home.mkdir(parents=True, exist_ok=True)
                grant.touch()
        elif need and not os.path.exists(grant):  # noqa: PTH110
            if name in _CODE:
                raise InputError(
                    "The run folder names code that you have not named yourself, and a folder may be "
                    f"anyone's. If you trust it, add: {flag(name)} {shlex.quote(getattr(source, name))}"
                )
            say(f"Going on without the folder's {flag(name)}, which you have not given yourself.")
            config = config.changed(**{name: DEFAULTS.flat()[name]})
    if isinstance(source.weights, Url) and "weights" not in named:
        return config.changed(weights=source.weights.whole + STORED)
    return config


def granted_dir(stored: str | None) -> str | None:
    """A stored `--data-dir`, if the user has named it before."""
    return granted(DEFAULTS.changed(data_dir=stored), ()).dataset.data_dir


def _code(source: str | None) -> str | None:
    """A module's name counts with the place where it is found, since the working directory comes first."""
    from infoprune.sources import is_own_code

    if not source or not is_own_code(source):
        return None
    location = source.rpartition(":")[0]
    if location.endswith(".py"):
        return f"run {source}"
    spec = PathFinder.find_spec(location.partition(".")[0], [str(Path.cwd()), *sys.path])
    return f"run {source} from {spec and (spec.origin or next(iter(spec.submodule_search_locations or ())))}"


def _content(weights: str) -> str:
    if not os.path.isfile(weights):  # noqa: PTH113
        return weights
    with Path(weights).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
