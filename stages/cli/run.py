"""`infoprune run` and `infoprune resume`."""

import atexit
import gc
import os
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

from ..config.parsing import make_config, overridden, read_toml
from ..console import is_first_worker
from ..report.overview import describe, overview
from ..store.folder import RunFolder
from ..workers.launch import launch
from ..workers.process import collector_paused


def main(arguments: Namespace) -> int:
    settings = overridden(read_toml(Path(arguments.config)) if arguments.config else {}, arguments.settings)
    if arguments.command == "resume":
        settings = overridden(RunFolder(arguments.folder).run().config, settings | {"out": arguments.folder})
    config = make_config(settings)
    _import_torch()
    if config.workers.nproc > 1 and "RANK" not in os.environ:
        return launch(arguments.words, config.workers.nproc)

    from ..session import execute

    path = execute(config, {})
    if is_first_worker():
        print(describe(overview(RunFolder(path))))
    return 0


def _import_torch() -> None:
    """Torch's objects last as long as the process, and sweeping them for garbage costs seconds."""
    if "torch" in sys.modules:
        return
    with collector_paused():
        import_module("torch")
        gc.freeze()
    atexit.register(gc.freeze)
