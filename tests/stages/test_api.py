"""The library leaves the process as it found it."""

import sys

from harness import QUICK, finish

SCRIPT = """
import ctypes, logging, os, random, signal, sys, warnings
import numpy, torch, torch._dynamo, torchvision, sklearn.datasets, matplotlib.figure
import infoprune

def state():
    return dict(
        environment=dict(os.environ), path=list(sys.path), logging=logging.root.manager.disable,
        threads=torch.get_num_threads(), gradients=torch.is_grad_enabled(), dtype=torch.get_default_dtype(),
        deterministic=torch.are_deterministic_algorithms_enabled(), benchmark=torch.backends.cudnn.benchmark,
        chance=(torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
        handlers=[signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
    )

opened = []
sys.addaudithook(lambda event, args: opened.append(args[1]) if event == "ctypes.dlsym" else None)
torch.set_grad_enabled(False)
before = state()
infoprune.stages.run(**{settings!r})
after = state()
print("changed:", [name for name in before if before[name] != after[name]], "mallopt" in opened)
"""


def test_a_run_of_the_users_file_has_no_side_effects(digits, tmp_path):
    (tmp_path / "neighbour.py").write_text("import torch\nact = torch.relu\n")
    (tmp_path / "net.py").write_text(
        "import torchvision\n"
        "class Net(torchvision.models.DenseNet):\n"
        "    def forward(self, x):\n"
        "        from neighbour import act\n"
        "        return super().forward(act(x))\n"
        "def make():\n"
        "    return Net(4, (3,), 8, num_classes=10)\n"
    )
    settings = QUICK | {"model": f"{tmp_path}/net.py:make", "data": str(digits), "out": str(tmp_path / "run")}
    assert "changed: [] False" in finish(["-c", SCRIPT.format(settings=settings)], [sys.executable])


FIRST_IMPORTS = """
import importlib, pkgutil, sys
import infoprune

packages = [each.name for each in pkgutil.iter_modules(infoprune.__path__, "infoprune.") if each.ispkg]
for name in [*infoprune.__all__, *packages, "infoprune.language.building", "infoprune.stages.session"]:
    for loaded in [each for each in sys.modules if each.startswith("infoprune")]:
        del sys.modules[loaded]
    importlib.import_module(name) if "." in name else getattr(importlib.import_module("infoprune"), name)
"""


def test_every_public_name_can_be_the_first_that_is_imported():
    finish([FIRST_IMPORTS], [sys.executable, "-c"])
