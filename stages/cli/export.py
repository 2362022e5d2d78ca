"""`infoprune export`."""

from argparse import Namespace
from pathlib import Path

import torch

from infoprune.errors import InputError, suggestion
from infoprune.forward.inputs import example_of
from infoprune.forward.resizing import input_size, shares_seen
from infoprune.runtimes import FORMATS, RUNTIMES
from infoprune.runtimes.timing import Clock, Served
from infoprune.saved.files import RunFiles
from infoprune.saved.loading import chosen_result, load_unwrapped
from infoprune.saved.records import Signature
from infoprune.saved.tokenizers import standalone_tokenizer

from ..config.parsing import make_config
from ..console import warn
from ..data.images.preprocessing import taken_by
from ..export.files import export
from ..export.hugging_face import check_exportable, export_folder
from ..setup.model import own_architecture
from ..store.atomic import write_atomically

_SAME_SPEED = 1.15


@torch.no_grad()
def main(arguments: Namespace) -> None:
    path, files = Path(arguments.to).expanduser(), RunFiles(arguments.folder)
    form = arguments.format or path.suffix.lstrip(".")
    if form == "hf":
        return _export_folder(files, arguments.stage, path)
    if form not in FORMATS:
        raise InputError(
            f"--format must be {', '.join(FORMATS)} or hf, not {form!r}.{suggestion(form, FORMATS)}"
        )
    if path.is_dir():
        raise InputError(f"--to {path} is a folder. Name a file, such as {path / f'model.{form}'}.")
    if path.exists() and path.suffix != f".{form}":
        raise InputError(f"{path} exists and is no .{form} file, so it is not overwritten.")
    given = make_config(arguments.settings)
    run, runtime = files.run(), RUNTIMES[form]
    architecture = own_architecture(given.architecture, run.architecture) if given.architecture else None
    result = chosen_result(files, arguments.stage)
    pruned, original = (
        load_unwrapped(files, each, architecture) for each in (result, chosen_result(files, 0))
    )
    preprocessing = taken_by(pruned, run.preprocessing)
    if result.int8 and form == "onnx":
        content, note = files.read(result.stage, "model.onnx"), "it is the int8 file that the run measured"
        write_atomically(path, content)
    else:
        if result.int8:
            warn(f"A {form} file holds the float model. For the int8 one, export to an .onnx file.")
        error, content = export(pruned, run, form, path, result.shift is not None)
        note = f"its output is within {error:.1e} of PyTorch's"
    print(f"Wrote {path} ({len(content) / 1e6:.1f} MB); {note}.")
    if size := input_size(pruned):
        seen = shares_seen(pruned)[0]
        part = f", which show only the middle {seen:.0%} of the starting model's view" if seen < 1 else ""
        print(f"It takes images of {'×'.join(map(str, size))}{part}, as its metadata says.")
    if isinstance(preprocessing, Signature) and run.noun == "texts":
        _write_tokenizer(files, preprocessing, path.with_suffix(".tokenizer.json"))
    clock = Clock(
        form, run.config["latency_batch"], given.latency_threads or run.config.get("latency_threads")
    )
    start = clock.serve(original, example_of(run.preprocessing))
    timing = clock.time_served(
        [start, Served(content, clock.batch_like(example_of(preprocessing)))], seconds=1
    )
    (before, after), (low, high) = timing.ms, timing.interval
    print(
        f"In {runtime.title} on this CPU, a batch of {clock.batch} takes {after:.2f} ms against "
        f"{before:.2f} ms unpruned: {timing.speedup:.2f}× as fast ({low:.2f} to {high:.2f})."
    )
    is_alike = run.config.get("runtime") == form and clock.threads == run.config.get("latency_threads")
    if is_alike and not 1 / _SAME_SPEED < timing.speedup / result.speedup < _SAME_SPEED:
        warn(f"The run timed it at {result.speedup:.2f}×. Trust the timing that had an idle machine.")
    return None


def _write_tokenizer(files: RunFiles, taken: Signature, path: Path) -> None:
    assert taken.max_length
    if content := standalone_tokenizer(files, taken.max_length):
        write_atomically(path, content)
        print(f"Wrote {path}, for tokenizers.Tokenizer.from_file.")
    else:
        print(f"Its tokenizer opens with AutoTokenizer.from_pretrained({str(files.stage_path(0))!r}).")


def _export_folder(files: RunFiles, stage: int | None, folder: Path) -> None:
    check_exportable(files.run(), folder)
    result = chosen_result(files, stage)
    if result.int8:
        warn("An hf folder holds the float model. For the int8 one, export to an .onnx file.")
    error, has_own_code = export_folder(load_unwrapped(files, result, None), files, folder)
    print(f"Wrote {folder}; its output is within {error:.1e} of the run's model.")
    print(
        "Its layers are in modeling_pruned.py there, so from_pretrained needs trust_remote_code=True."
        if has_own_code
        else "It has the stock architecture, so from_pretrained opens it as any other."
    )
