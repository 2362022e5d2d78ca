"""Record a benchmark's figures in `results/TABLE.json`, from which `draw.py` draws the docs' tables.

A table holds what one version measured on one machine. Set BENCHMARK_RESULTS to write to another folder.
"""

import json
import os
import platform
import shlex
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

import infoprune

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It counts only before ONNX Runtime is imported.

COMMITTED = Path(__file__).with_suffix("")
FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "bf16",
    "amx_int8": "AMX",
}


def record(table: str, row: dict[str, Any], keys: int = 1) -> None:
    """Print a row, and add it to a table. Several processes may do so at once.

    Args:
        table: The file's name, less `.json`. Rows from another machine or version are dropped from it.
        row: The cells by column heading, in the order to draw them. None is an empty cell. Floats are drawn
            with two decimals, and with × under a heading that has "speed-up"; a string is drawn as it is.
            Rows that differ only in "Seed" and the figures after it are drawn as one, with their mean.
        keys: How many of the first cells name the row. It replaces an earlier row of that name.
    """
    row = {heading: round(cell, 4) if isinstance(cell, float) else cell for heading, cell in row.items()}
    print(f"{table}: {row}", flush=True)
    path = Path(os.environ.get("BENCHMARK_RESULTS", COMMITTED), f"{table}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    setting = {
        "machine": machine(),
        "infoprune": infoprune.__version__,
        "torch": version("torch").split("+")[0],
    }
    with FileLock(path.with_name(".lock")):
        earlier = json.loads(path.read_text("utf-8")) if path.exists() else {}
        rows = earlier["rows"] if setting.items() <= earlier.items() else []
        named = {tuple(each.values())[:keys]: each for each in [*rows, row | {"command": command()}]}
        content = json.dumps(setting | {"rows": list(named.values())}, indent=1, ensure_ascii=False)
        path.write_text(content + "\n", "utf-8")


def machine() -> str:
    """Name the CPU, with the instructions that matter to speed."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    features = [name for flag, name in FEATURES.items() if flag in facts.get("flags", "").split()]
    name = facts.get("model name", platform.machine())
    return f"{name} ({', '.join(features)})" if features else name


def command() -> str:
    """Spell this process's command, with each path replaced by its flag's name: `--data DATA`."""
    words = [part for word in sys.argv[1:] for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        is_value = before.startswith("--")
        is_path = Path(word).is_absolute() or (is_value and Path(word).exists())
        shown.append((before[2:].upper() if is_value else "PATH") if is_path else word)
    threads = os.environ.get("OMP_NUM_THREADS")
    workers = os.environ.get("LOCAL_WORLD_SIZE")
    return shlex.join(
        [
            *([f"OMP_NUM_THREADS={threads}"] if threads else []),
            *(["torchrun", "--nproc-per-node", workers] if workers else ["python"]),
            f"benchmarks/{Path(sys.argv[0]).name}",
            *shown,
        ]
    )
