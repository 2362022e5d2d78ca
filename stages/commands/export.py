"""`infoprune export`."""

from argparse import Namespace
from pathlib import Path

from infoprune.errors import InputError, suggestion
from infoprune.runfiles import RunFiles

from ..exporting import FORMATS, export
from ..settings import make_config
from ..starting import own_architecture


def main(arguments: Namespace) -> None:
    path, files = Path(arguments.to), RunFiles(arguments.folder)
    form = arguments.format or path.suffix.lstrip(".")
    if form not in FORMATS:
        raise InputError(f"--format must be {' or '.join(FORMATS)}, not {form!r}.{suggestion(form, FORMATS)}")
    if path.is_dir():
        raise InputError(f"--to {path} is a folder. Name a file, such as {path / f'model.{form}'}.")
    if path.exists() and path.suffix != f".{form}":
        raise InputError(f"{path} exists and is no .{form} file, so it is not overwritten.")
    source = make_config(arguments.settings).architecture
    outcome = export(
        files, arguments.stage, own_architecture(source, files.run()) if source else None, form, path
    )
    print(
        f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB); "
        f"its logits are within {outcome.error:.1e} of PyTorch's."
    )
    print(
        f"In {FORMATS[form].runtime} on this CPU, a batch of {outcome.batch} takes "
        f"{outcome.after_ms:.2f} ms against "
        f"{outcome.before_ms:.2f} ms unpruned: {outcome.before_ms / outcome.after_ms:.2f}× as fast."
    )
