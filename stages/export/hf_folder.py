"""A folder that `from_pretrained` opens. It is opened, and compared with our model, before it is kept."""

import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

import infoprune
from infoprune.errors import InputError, RunError, first_line, import_extra, raise_if_out_of_memory
from infoprune.forward.inputs import example_of
from infoprune.forward.outputs import agree, output_for, relative_error
from infoprune.forward.resizing import input_size
from infoprune.runs.loading import workable
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Preprocessing, Run
from infoprune.runs.tokenizers import load_tokenizer
from infoprune.sources import Request, build, modeling_pruned
from infoprune.sources.form import Finished, Form
from infoprune.sources.hugging_face import quiet
from infoprune.sources.weights import plain_state

from ..data.images.preprocessing import taken_by
from ..store.atomic import write_atomically
from .companions import write_image_processor, write_json, write_sentence_files
from .describing import as_stock, pruning_of
from .model_file import trial_batches

_CODE = "modeling_pruned.py"
MARK, _FILES = "infoprune_version", "infoprune_files"  # In config.json.
_PROBLEMS = {"multilabel": "multi_label_classification", "regress": "regression"}
_CLASSES = """

class PrunedConfig(transformers.{config}):
    model_type = "pruned-{kind}"  # A type of its own, so that it never opens as the whole model.


class Pruned{model}(transformers.{model}):
    config_class = PrunedConfig

    def __init__(self, config):
        super().__init__(config)
        restructure(self, config.pruning)
        resize(self, config.pruning)
"""


def check_exportable(run: Run, target: Path) -> None:
    if not str(run.architecture.source).startswith("hf:"):
        raise InputError("--format hf is for a run that began from an hf: model. Export to ONNX or pt2.")
    if MARK in _config_in(target):
        return
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is no earlier export, so it is not overwritten.")


@torch.no_grad()
def export_folder(model: nn.Module, files: RunFiles, target: Path) -> tuple[float, bool]:
    """The relative error, and whether the folder needs `trust_remote_code`."""
    run, transformers = files.run(), import_extra("transformers", "hf")
    assert run.architecture.config
    form, taken = Form.stored_in(run.architecture.config), taken_by(model, run.preprocessing)
    built = workable(build("hf:stored", Request(config=run.architecture.config)).model, None)
    pruned, whole = (each.base if isinstance(each, Finished) else each for each in (model, built))
    config: Any = whole.config
    config.update({MARK: infoprune.__version__, "dtype": torch.float32})
    if run.task == "classify" and config.num_labels > 1 and config.problem_type:
        config.problem_type = "single_label_classification"
    config.problem_type = _PROBLEMS.get(run.task, config.problem_type)
    if run.classes and len(run.classes) == config.num_labels:
        config.id2label = dict(enumerate(run.classes))
        config.label2id = {name: number for number, name in enumerate(run.classes)}

    def error_of(opened: nn.Module) -> float | None:
        pairs = [
            (output_for(form.around(opened), each), output_for(model, each)) for each in trial_batches(taken)
        ]
        return max(relative_error(*pair) for pair in pairs) if all(agree(*pair) for pair in pairs) else None

    stock = None
    for size in dict.fromkeys([input_size(model), None]):
        with quiet(transformers), suppress(Exception):  # Each architecture has its own way to refuse sizes.
            if stock is None and error_of(found := as_stock(pruned, whole, size)) is not None:
                stock = found
    with tempfile.TemporaryDirectory() as name, quiet(transformers), explaining_failure():
        folder, has_own_code = Path(name), stock is None
        if isinstance(taken, Preprocessing):
            write_image_processor(folder, taken)
        else:
            tokenizer = load_tokenizer(files)
            write_sentence_files(folder, form, config.hidden_size, tokenizer.model_max_length)
            tokenizer.save_pretrained(folder)
        if stock is None:
            _write_with_code(folder, pruned, whole, form, run)
        else:
            stock.save_pretrained(folder)
        with model_class(folder, type(whole), has_own_code) as kind:
            opened, loaded = kind.from_pretrained(folder, output_loading_info=True)
            error = None if loaded["missing_keys"] or loaded["unexpected_keys"] else error_of(opened)
        if error is None:
            raise RunError("The hf export differs from the PyTorch model, so it was not kept.")
        replace_export(target, folder)
    return error, has_own_code


def _config_in(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "config.json").read_bytes()))
    return {}


def replace_export(target: Path, folder: Path) -> None:
    """An earlier export's files go, since a loader would take them for this model's. The user's own stay."""
    config = folder / "config.json"
    files = (path for path in folder.rglob("*") if path.is_file() and path != config)
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    write_json(config, json.loads(config.read_bytes()) | {_FILES: names})
    for name in ("config.json", *_config_in(target).get(_FILES, [])):
        path = target / name
        if path.is_file() and path.parent.resolve().is_relative_to(target.resolve()):  # Anyone can edit it.
            path.unlink()
    # The config comes last, so that a folder which a kill left unfinished does not open.
    for name in (*names, "config.json"):
        write_atomically(target / name, folder / name)


def _write_with_code(folder: Path, pruned: Any, whole: Any, form: Form, run: Run) -> None:
    taken, first_size = run.preprocessing, run.architecture.first_size
    taken = replace(taken, size=first_size) if first_size and isinstance(taken, Preprocessing) else taken
    own = with_own_code(folder, whole, form.factory) | {
        "pruning": pruning_of(pruned, whole, example_of(taken))
    }
    write_json(folder / "config.json", json.loads(whole.config.to_json_string(use_diff=False)) | own)
    safetensors.torch.save_file(plain_state(pruned), folder / "model.safetensors", {"format": "pt"})


def with_own_code(folder: Path, stock: Any, factory: str) -> dict[str, Any]:
    """Write the code for a model that no config describes. Returns what its config must say of that."""
    names = {"config": type(stock.config).__name__, "model": type(stock).__name__}
    kind, module = stock.config.model_type, _CODE.removesuffix(".py")
    code = Path(modeling_pruned.__file__).read_text("utf-8")
    code = code.replace("import torch\n", "import torch\nimport transformers\n", 1)
    (folder / _CODE).write_text(code + _CLASSES.format(kind=kind, **names), "utf-8")
    return {
        "model_type": f"pruned-{kind}",
        "architectures": [f"Pruned{names['model']}"],
        "auto_map": {"AutoConfig": f"{module}.PrunedConfig", factory: f"{module}.Pruned{names['model']}"},
    }


@contextmanager
def model_class(folder: Path, stock: type, has_own_code: bool) -> Iterator[Any]:
    """Imported here, since `trust_remote_code` would leave a copy in the user's cache."""
    if not has_own_code:
        yield stock
        return
    spec = importlib.util.spec_from_file_location("_infoprune_export", folder / _CODE)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        yield getattr(module, f"Pruned{stock.__name__}")
    finally:
        del sys.modules[spec.name]
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)


@contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, OSError):
        raise
    except Exception as error:  # The architecture's own code ran on a shape that it was not written for.
        raise_if_out_of_memory(error)
        raise RunError(f"This model cannot be exported as hf ({first_line(error)}). Try ONNX.") from error
