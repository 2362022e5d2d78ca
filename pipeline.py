"""The `infoprune` command, runnable from a clone that is not installed."""

import importlib.util
import sys
from pathlib import Path

if __name__ != "pipeline":  # Run as a script, or re-imported as one by a spawned loader worker.
    root = Path(__file__).resolve().parent
    spec = importlib.util.spec_from_file_location(
        "infoprune", root / "pruner/__init__.py", submodule_search_locations=[f"{root}/pruner", str(root)]
    )
    assert spec and spec.loader
    sys.modules["infoprune"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["infoprune"])

if __name__ == "__main__":
    from infoprune.stages.cli import main

    sys.exit(main())
