"""What the process does with memory that it has freed."""

import platform
import subprocess
import sys

import pytest

_SCRIPT = """
from pathlib import Path
import mmap
import numpy as np
from infoprune.stages.workers.process import keep_freed_memory, return_freed_memory

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

keep_freed_memory()
before, blocks = resident(), [np.ones(2**20) for _ in range(20)]
del blocks[:-1]
kept = resident()
return_freed_memory()
print(kept - before, resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is steered")
def test_freed_memory_is_kept_until_it_is_returned():
    printed = subprocess.run([sys.executable, "-c", _SCRIPT], capture_output=True, check=True).stdout
    kept, left = map(int, printed.split())
    assert kept > 150 and left < 30  # Of 160 MB, with 8 still in use.
