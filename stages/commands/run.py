"""`infoprune run` and `infoprune resume`."""

import os
from argparse import Namespace
from pathlib import Path

from infoprune.runfiles import RunFiles

from ..console import is_first_worker
from ..folder import RunFolder
from ..launch import launch
from ..overview import describe, overview
from ..settings import make_config, overridden, read_toml


def main(arguments: Namespace) -> int:
    settings = overridden(read_toml(Path(arguments.config)) if arguments.config else {}, arguments.settings)
    if arguments.command == "resume":
        settings = overridden(RunFiles(arguments.folder).run()["config"], settings) | {
            "out": arguments.folder
        }
    config = make_config(settings)
    if config.nproc > 1 and "RANK" not in os.environ:
        return launch(arguments.words, config.nproc)

    from ..running import execute

    path = execute(config, {})
    if is_first_worker():
        print(describe(overview(RunFolder(path))))
    return 0
