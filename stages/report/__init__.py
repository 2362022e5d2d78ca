"""`report.html`: one self-contained page about a run."""

from pathlib import Path

from ..folder import RunFolder, write_atomically


def write_report(folder: RunFolder, status: str | None = None) -> Path:
    from .page import render  # matplotlib is slow to import, and only this needs it.

    path = folder.path / "report.html"
    write_atomically(path, render(folder, status).encode("utf-8", "backslashreplace"))
    return path
