"""`infoprune export`."""

from argparse import Namespace
from pathlib import Path

import torch

from infoprune.errors import InputError, suggestion
from infoprune.runtimes import RUNTIMES
from infoprune.runtimes.timing import Clock
from infoprune.saved.files import RunFiles
from infoprune.saved.loading import chosen_result, load_unwrapped

from ..config.parsing import make_config
from ..export import FORMATS, export
from ..setup.model import own_architecture


@torch.no_grad()
def main(arguments: Namespace) -> None:
    path, files = Path(arguments.to).expanduser(), RunFiles(arguments.folder)
    form = arguments.format or path.suffix.lstrip(".")
    if form not in FORMATS:
        raise InputError(f"--format must be {' or '.join(FORMATS)}, not {form!r}.{suggestion(form, FORMATS)}")
    if path.is_dir():
        raise InputError(f"--to {path} is a folder. Name a file, such as {path / f'model.{form}'}.")
    if path.exists() and path.suffix != f".{form}":
        raise InputError(f"{path} exists and is no .{form} file, so it is not overwritten.")
    given = make_config(arguments.settings)
    run, runtime = files.run(), RUNTIMES[form]
    architecture = own_architecture(given.architecture, run.architecture) if given.architecture else None
    pruned, original = (
        load_unwrapped(files, chosen_result(files, each), architecture) for each in (arguments.stage, 0)
    )
    error, served = export(pruned, run, form, path)
    print(
        f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB); its output is within {error:.1e} of PyTorch's."
    )
    clock = Clock(
        form, run.config["latency_batch"], given.latency_threads or run.config.get("latency_threads")
    )
    example = torch.zeros(1, *run.preprocessing.shape)
    timing = clock.time_served([runtime.write(original, example, {}), served], example, seconds=1)
    (before, after), (low, high) = timing
    print(
        f"In {runtime.title} on this CPU, a batch of {clock.batch} takes {after:.2f} ms against "
        f"{before:.2f} ms unpruned: {timing.speedup:.2f}× as fast ({low:.2f} to {high:.2f})."
    )
