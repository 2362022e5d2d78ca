"""Models from the user's own code: `file.py:factory` and `package.module:factory`."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from ..errors import InputError, first_line, suggestion
from .request import Built, Request


def from_code(source: str, request: Request) -> Built:
    location, _, name = source.rpartition(":")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
        if not callable(factory := getattr(module, name, None)):
            raise InputError(f"{location} has no function or class {name!r}.{suggestion(name, dir(module))}")
        takes_classes = request.classes and "num_classes" in inspect.signature(factory).parameters
        model = factory(num_classes=request.classes) if takes_classes else factory()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Could not build {source} ({first_line(error)}).") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{source} returns {type(model).__name__}, not a torch.nn.Module.")
    return Built(model)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist.")
    path = path.resolve()
    # As when the file is run: its neighbours come first, and stay importable for later imports.
    if sys.path[0] != str(path.parent):
        sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    taken = sys.modules.get(path.stem)
    if taken is None or getattr(taken, "__file__", None) == str(path):
        sys.modules[path.stem] = module
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)
