"""`infoprune export`."""

from argparse import Namespace
from pathlib import Path

import torch

from infoprune.backends import BACKENDS, LANGUAGE_DEPLOYED
from infoprune.backends.clock import Clock
from infoprune.errors import InputError, suggestion
from infoprune.forward.inputs import example_of
from infoprune.forward.resizing import input_size, shares_seen
from infoprune.runs.loading import chosen_result, load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Signature
from infoprune.runs.tokenizers import standalone_tokenizer

from ..config.parsing import make_config
from ..console import warn
from ..export.hf_folder import check_exportable, export_folder
from ..export.model_file import checked_export
from ..language.exporting import checked_gguf, export_causal_folder
from ..model.starting import own_architecture
from ..store.atomic import write_atomically
from .choosing import chosen_stage

_SAME_SPEED = 1.15


@torch.no_grad()
def main(arguments: Namespace) -> None:
    path, files = Path(arguments.to).expanduser(), RunFiles(arguments.folder)
    form = arguments.format or path.suffix.lstrip(".")
    stage = chosen_stage(arguments, files, print)
    if form == "hf":
        return _export_folder(files, stage, path)
    forms = (
        ["gguf"] if files.run().generation else [name for name in BACKENDS if BACKENDS[name].suffix == name]
    )
    if form not in forms:
        raise InputError(f"--format must be {', '.join(forms)} or hf, not {form!r}.{suggestion(form, forms)}")
    if path.is_dir():
        raise InputError(f"--to {path} is a folder. Name a file, such as {path / f'model.{form}'}.")
    if path.exists() and path.suffix != f".{form}":
        raise InputError(f"{path} exists and is no .{form} file, so it is not overwritten.")
    if form == "gguf":
        return _export_gguf(files, stage, path)
    given = make_config(arguments.settings)
    run, runtime = files.run(), BACKENDS[form]()
    architecture = (
        own_architecture(given.source.architecture, run.architecture) if given.source.architecture else None
    )
    result = chosen_result(files, stage)
    pruned, original = (
        load_unwrapped(files, each, architecture) for each in (result, chosen_result(files, 0))
    )
    if result.int8 and result.file == f"model.{form}":
        content, note = files.read(result.stage, result.file), "it is the int8 file that the run measured"
    else:
        if result.int8:
            warn(
                f"A {form} file holds the float model. For the int8 one, export to a name like {result.file}."
            )
        content, error = checked_export(pruned, run, runtime, fold=not result.shift)
        note = f"its output is within {error:.1e} of PyTorch's"
    write_atomically(path, content)
    print(f"Wrote {path} ({len(content) / 1e6:.1f} MB); {note}.")
    if size := input_size(pruned):
        seen = shares_seen(pruned)[0]
        part = f", which show only the middle {seen:.0%} of the starting model's view" if seen < 1 else ""
        print(f"It takes images of {'×'.join(map(str, size))}{part}, as its metadata says.")
    if isinstance(run.preprocessing, Signature) and run.noun == "texts":
        _write_tokenizer(files, run.preprocessing, path.with_suffix(".tokenizer.json"))
    threads = given.serving.latency_threads or run.config.get("latency_threads")
    clock = Clock(original, example_of(run.preprocessing), form, run.config["latency_batch"], threads)
    timing = clock.against_reference(clock.serve_file(content, size))
    (before, after), (low, high) = timing.ms, timing.interval
    print(
        f"In {runtime.title} on this CPU, a batch of {clock.batch} takes {after:.2f} ms against "
        f"{before:.2f} ms unpruned: {timing.speedup:.2f}× as fast ({low:.2f} to {high:.2f})."
    )
    is_alike = run.config.get("runtime") == form and clock.threads == run.config.get("latency_threads")
    is_alike = is_alike and not files.timings_here()
    expected = result.speedup / (chosen_result(files, 0).speedup if files.teacher() else 1)
    if is_alike and not 1 / _SAME_SPEED < timing.speedup / expected < _SAME_SPEED:
        warn(
            f"The run timed it at {expected:.2f}×. If this is another machine, `infoprune time` picks "
            "again for it. If not, trust the timing that had it idle."
        )
    return None


def _write_tokenizer(files: RunFiles, taken: Signature, path: Path) -> None:
    assert taken.max_length
    if content := standalone_tokenizer(files, taken.max_length):
        write_atomically(path, content)
        print(f"Wrote {path}, for tokenizers.Tokenizer.from_file.")
    else:
        print(f"Its tokenizer opens with AutoTokenizer.from_pretrained({str(files.stage_path(0))!r}).")
        if taken.prompt:
            print(f"Put {taken.prompt!r} before each text, or before the first of a pair.")


def _export_gguf(files: RunFiles, stage: int | None, path: Path) -> None:
    result = chosen_result(files, stage)
    if result.file:
        content, note = files.checked(result.stage, result.file), "it is the file that the run measured"
    else:
        (backend := BACKENDS[LANGUAGE_DEPLOYED]()).check()
        content, error = checked_gguf(load_unwrapped(files, result, None), backend)
        note = f"llama.cpp gives PyTorch's tokens, and its log-probabilities within {error:.1e}"
    write_atomically(path, content)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB), with its tokenizer; {note}.")


def _export_folder(files: RunFiles, stage: int | None, folder: Path) -> None:
    check_exportable(files.run(), folder)
    result, kind = chosen_result(files, stage), files.run().quantisation
    if result.int8:
        warn(f"An hf folder holds the float model. For the {kind} one, export to a name like {result.file}.")
    model = load_unwrapped(files, result, None)
    is_language = bool(files.run().generation)
    error, has_own_code = (
        export_causal_folder(model, folder) if is_language else export_folder(model, files, folder)
    )
    print(f"Wrote {folder}; its output is within {error:.1e} of the run's model.")
    print(
        "Its layers are in modeling_pruned.py there, so from_pretrained needs trust_remote_code=True."
        if has_own_code
        else "It has the stock architecture, so from_pretrained opens it as any other."
    )
