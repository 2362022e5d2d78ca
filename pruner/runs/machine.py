"""Which machine this is, as far as speed goes. Its host name is no part of that."""

import os
import platform
import re
from functools import cache
from pathlib import Path

from ..errors import counted


def this_machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return ", ".join([_processor(), counted(cores, "core"), *_gpus()])


def file_name_for(machine: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", machine.lower()).strip("-") + ".json"


def _gpus() -> list[str]:
    """As the driver lists them, since `inspect` must not import torch."""
    cards = Path("/proc/driver/nvidia/gpus").glob("*/information")
    return sorted({name for each in cards for name in re.findall(r"^Model:\s*(.+)", each.read_text(), re.M)})


@cache
def _processor() -> str:
    facts = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    # Arm processors have a part number in place of a name.
    name, part = (re.search(rf"^{key}\s*: *(.+)", facts, re.M) for key in ("model name", "CPU part"))
    if not name:
        return f"{platform.processor() or platform.machine()} {part[1] if part else ''}".strip()
    # A cloud gives several generations one name, and these instructions decide what int8 gains.
    integers = [each for flag, each in (("_vnni", "VNNI"), ("amx_int8", "AMX")) if flag in facts]
    return " ".join(name[1].split()) + (f" with {' and '.join(integers)}" if integers else "")
