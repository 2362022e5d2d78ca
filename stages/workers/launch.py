"""Starting `--nproc` workers through torchrun's launcher, with nothing that other machines can reach."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import infoprune

from .process import process_restored, usable_cores
from .signals import LAUNCHER_PID, handlers_restored

_HOST = "127.0.0.1"


def launch(settings: Mapping[str, Any], count: int) -> int:
    """Do the run that these checked settings describe on `count` local workers, and return its status."""
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    package = Path(infoprune.__file__).parent
    program = [str(package.with_name("pipeline.py"))] if package.name == "pruner" else ["-Pm", "infoprune"]
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count)), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    fixed = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, LAUNCHER_PID: str(os.getpid())}
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]  # Windows has two.
    with process_restored(), handlers_restored(*numbers), tempfile.TemporaryDirectory() as private:
        os.environ.update(defaults | dict(os.environ) | fixed)
        logging.disable(logging.ERROR)  # Silences torchrun: workers word their own errors.
        file = Path(private, "settings.json")  # Every user can read a command line.
        file.write_text(json.dumps(settings))
        # Torch's own store would listen on every interface. The launcher shares this one, by its port.
        listener = socket.create_server((_HOST, 0))
        port = listener.getsockname()[1]
        store = TCPStore(_HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            logs_specs=DefaultLogsSpecs(private),
            run_id="infoprune",
            rdzv_backend="static",
            rdzv_endpoint=f"{_HOST}:{store.port}",
            rdzv_configs={"rank": 0},
            max_restarts=0,
        )
        try:
            elastic_launch(config, sys.executable)(*program, "run", "--launched", str(file))
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as failure:
            codes = {each.exitcode for each in failure.failures.values()}
            return next((code for code in (2, 128 + signal.SIGINT, 128 + signal.SIGTERM) if code in codes), 1)
    return 0
