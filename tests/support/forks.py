"""The command line in real processes that skip the imports: each is forked from one that has done them."""

import gc
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

CLI = "infoprune.stages.cli:main"
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.run", "torch.distributed.tensor", "torchvision"),
        *("infoprune.stages.session", "infoprune.stages.report.page", "matplotlib.backends.backend_svg"),
        *("torch.distributed.fsdp", "torch.onnx._internal.exporter._core"),
    ]
)


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, entry, words, environment):
        output, sink = _SERVER.Pipe(duplex=False)
        self.process = _SERVER.Process(target=_serve, args=(entry, words, environment, sink))
        self.process.start()
        self.stdout = os.fdopen(os.dup(output.fileno()))
        self.pid, self.kill, self.terminate = self.process.pid, self.process.kill, self.process.terminate
        output.close()
        sink.close()

    def communicate(self, timeout=300):
        """Ends only when every worker has let go of the pipe."""
        reader = ThreadPoolExecutor(1)
        output = reader.submit(self.stdout.read).result(timeout)
        reader.shutdown()
        self.stdout.close()
        self.process.join(timeout)
        self.returncode = self.process.exitcode
        return output, None


def script(words):
    """As `python -c`."""
    exec(words[0], {})


class _Worker(subprocess.Popen):
    """Where torchrun's launcher would start Python anew."""

    def __init__(self, args, env, **_streams):
        self.environment = env
        super().__init__(args)

    def _execute_child(self, args, *_):
        self.pid, self._child_created = os.fork(), True
        if not self.pid:
            os.setsid()
            # Torch makes its thread pool anew after a fork, and aborts if gloo's threads race to do so.
            sys.modules["torch"].set_num_threads(1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _main(CLI, args[args.index("run") :], self.environment)


def _serve(entry, words, environment, sink):
    import torch
    from shortcuts import take_shortcuts
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    for descriptor in (1, 2):
        os.dup2(sink.fileno(), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1, closefd=False) for descriptor in (1, 2))
    gc.freeze()
    torch.set_num_threads(1)
    take_shortcuts()
    SubprocessHandler._popen = lambda _self, args, env: _Worker(args, env)
    _main(entry, words, environment)


def _main(entry, words, environment):
    os.environ.clear()
    os.environ.update(environment)
    code = 1
    try:
        code = pkgutil.resolve_name(entry)(words) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
