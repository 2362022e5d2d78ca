"""Messages and progress on stderr, from the first worker only; tables for stdout."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any


def is_first_worker() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    from tqdm import tqdm

    if is_first_worker():
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    if is_first_worker():
        warnings.warn(message, stacklevel=2)


def progress(
    description: str, total: int | None, unit: str, initial: int = 0, form: str | None = None
) -> Any:
    from tqdm import tqdm

    seconds = 0.2 if sys.stderr.isatty() else 30  # A log file wants few updates.
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        bar_format=form,
        position=None if sys.stderr.isatty() else 0,  # Stacked bars would put cursor codes in a log file.
        miniters=0,
        leave=False,
        delay=min(seconds, 5),
        mininterval=seconds,
        maxinterval=60,
        disable=not is_first_worker(),
    )


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: Sequence[int] = (0,)) -> str:
    lines = [["-" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column in left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def as_text(cell: str) -> str:
    """A spreadsheet would run a CSV cell such as =1+1. An apostrophe keeps it text."""
    return f"'{cell}" if re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"-\d+", cell) else cell


def count(value: float) -> str:
    """125485696 as 125.5M."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.0f}"


def figure(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)
