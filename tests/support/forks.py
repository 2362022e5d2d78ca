"""The command line in real processes that skip the imports: each is forked from one that has done them."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.launcher.api", "torch.distributed.tensor", "torchvision"),
        *("infoprune.stages.session", "infoprune.stages.report.page", "matplotlib.backends.backend_svg"),
    ]
)


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, words, environment):
        output, sink = _SERVER.Pipe(duplex=False)
        self.process = _SERVER.Process(target=_serve, args=(words, environment, sink))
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
            _main(args[args.index("infoprune") + 1 :] if "-m" in args else args[2:], self.environment)


def _serve(words, environment, sink):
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
    _main(words, environment)


def _main(words, environment):
    from infoprune.stages.cli import main

    os.environ.clear()
    os.environ.update(environment)
    code = 1
    try:
        code = main(words)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
