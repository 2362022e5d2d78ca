"""Starting `--nproc` workers through torchrun's launcher."""

import logging
import os
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import infoprune

from .process import process_restored, usable_cores
from .signals import LAUNCHER_PID, handlers_restored


def launch(arguments: list[str], count: int) -> int:
    """Run `infoprune ARGUMENTS` on `count` local workers, and return the exit status."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    script = Path(infoprune.__file__).parent.with_name("pipeline.py")
    in_clone = Path(infoprune.__file__).parent.name == "pruner"
    program = [str(script)] if in_clone else ["-P", "-m", "infoprune"]
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // count)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        LAUNCHER_PID: str(os.getpid()),
    }
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]  # Windows has two.
    with process_restored(), handlers_restored(*numbers), tempfile.TemporaryDirectory() as logs:
        os.environ.update(defaults | dict(os.environ))
        logging.disable(logging.ERROR)  # Silences torchrun: workers word their own errors.
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            logs_specs=DefaultLogsSpecs(logs),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            rdzv_configs={"is_host": True},
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        try:
            elastic_launch(config, sys.executable)(*program, *arguments)
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as failure:
            codes = {each.exitcode for each in failure.failures.values()}
            return next((code for code in (2, 128 + signal.SIGINT, 128 + signal.SIGTERM) if code in codes), 1)
    return 0
