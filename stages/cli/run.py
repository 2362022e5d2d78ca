"""`infoprune run` and `infoprune resume`."""

import atexit
import gc
import json
import os
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

from ..config.parsing import configured
from ..config.settings import Config
from ..console import is_first_worker
from ..report.overview import describe, overview
from ..store.folder import RunFolder
from ..workers.launch import launch
from ..workers.process import collector_paused


def main(arguments: Namespace) -> int:
    is_fresh = "torch" not in sys.modules
    with collector_paused():
        if launched := getattr(arguments, "launched", None):
            settings = json.loads(Path(launched).read_text())
            config, anew = Config.of(settings), settings.get("anew", False)
        else:
            config = configured(
                arguments.settings, arguments.config, folder := getattr(arguments, "folder", None)
            )
            anew = bool(folder) and "minutes" in arguments.settings
        import_module("torch")
        if is_fresh:  # Torch's objects last as long as the process, and sweeping them costs seconds.
            gc.freeze()
            atexit.register(gc.freeze)
    if config.workers.nproc > 1 and "RANK" not in os.environ:
        return launch(config.with_secrets() | {"anew": anew}, config.workers.nproc)

    from ..session import execute

    path = execute(config, {}, anew)
    if is_first_worker():
        print(describe(overview(RunFolder(path))))
    return 0
