import os

import filelock
import pytest
from harness import finish, victim_run


@pytest.fixture(scope="session")
def unbroken(digits, tmp_path_factory):
    """The reference run for a number of workers. Test processes share it."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def reference(workers):
        out = base / f"unbroken-{workers}"
        with filelock.FileLock(f"{out}.lock"):
            if not out.exists():
                finish(victim_run(digits, out, nproc=workers))
        return out

    return reference
