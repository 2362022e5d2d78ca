"""`infoprune export`."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

from infoprune.errors import InputError, suggestion
from infoprune.runtimes import RUNTIMES
from infoprune.runtimes.timing import interleaved_ms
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
    source = make_config(arguments.settings).architecture
    run, runtime = files.run(), RUNTIMES[form]
    architecture = own_architecture(source, run.architecture) if source else None
    pruned, original = (
        load_unwrapped(files, chosen_result(files, each), architecture) for each in (arguments.stage, 0)
    )
    error, served = export(pruned, run, form, path)
    print(
        f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB); its output is within {error:.1e} of PyTorch's."
    )
    batch = torch.zeros(run.config["latency_batch"], *run.preprocessing.shape)
    unpruned = runtime.open(runtime.write(original, batch, {}))
    before, after = interleaved_ms([partial(each, batch) for each in (unpruned, served)], seconds=1)
    print(
        f"In {runtime.title} on this CPU, a batch of {len(batch)} takes {after:.2f} ms against "
        f"{before:.2f} ms unpruned: {before / after:.2f}× as fast."
    )
