"""What `predict` is given, as samples in the order given. A fault costs only the input that has it."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs
from infoprune.runs.records import Preprocessing, Signature

from ..console import warn
from ..data.images.files import read_files
from ..data.images.listing import images_below, tables_in
from ..data.images.locating import Locator
from ..data.images.preprocessing import normalised
from ..data.names import TABLE_SUFFIXES, split_mentioned
from ..data.tables.columns import table_and_inputs
from ..data.texts.tokens import Tokens


class Sample(NamedTuple):
    name: str  # The file or the text.
    read: Callable[[], Inputs]  # As a batch of one, or for an embedder that ranks, of a query and a passage.


def images_in(given: str, taken: Preprocessing, column: str | None) -> Iterator[Sample]:
    def read(paths: list[Path], name: str) -> Inputs:
        if len(paths) != 1:
            raise InputError(f"{given}: {name!r} names {'several images' if paths else 'no image'}.")
        return normalised(read_files(paths, taken, np.arange(1), ()), taken).contiguous()

    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"{given} does not exist.")
    if path.is_dir():
        if not (paths := images_below(path)):
            raise InputError(f"{given} holds no images.")
        found = [(str(each), [each]) for each in paths]
    elif path.suffix.lower() in TABLE_SUFFIXES:
        table, (index,) = table_and_inputs(path, locator := Locator(path.parent), column)
        cells, split = table.columns[index], split_mentioned(path.stem) or "test"
        found = list(zip(cells, locator.find_all(cells, [split] * len(cells), path.stem), strict=True))
    else:
        found = [(given, [path])]
    return (Sample(name, partial(read, paths, name)) for name, paths in found)


def texts_in(
    given: str, taken: Signature, column: str | None, tokenizer: Any, ranks: bool
) -> Iterator[Sample]:
    """What names no file or folder is a text itself."""
    found = [each for path in files_named(given) for each in _texts_of(path, column, ranks)]
    texts: list[tuple[str, ...]] = found or [(given,)]
    takes_pairs = taken.pairs or bool(taken.prompts)
    if any(len(each) != 1 + takes_pairs for each in texts):
        wanted = "pairs of texts, from two columns of a table" if takes_pairs else "single texts"
        raise InputError(f"{given}: the model takes {wanted}. See --input-column.")
    apart: list[tuple[str, ...]] = [
        (prompt + text,) for pair in texts for prompt, text in zip(taken.prompts, pair, strict=False)
    ]
    tokens = Tokens(apart or texts, tokenizer, taken)
    tokens.warn_if_truncated("given")
    rows = np.arange(len(tokens)).reshape(len(texts), -1)
    names = (" | ".join(each) if takes_pairs else each[0] for each in texts)
    return (Sample(name, partial(tokens.padded, own)) for name, own in zip(names, rows, strict=True))


def files_named(given: str) -> list[Path]:
    try:
        path = Path(given).expanduser()
        is_folder, is_file = path.is_dir() and bool(given), path.is_file()
    except (OSError, ValueError, RuntimeError):  # Too long, or otherwise no path.
        return []
    if is_folder:
        if found := tables_in(path, json=True):
            return found
        raise InputError(f"The folder {given} holds no tables of texts.")
    if not is_file and path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(f"{given} does not exist.")
    if not is_file and re.fullmatch(r"\S+[/\\]\S*", given):
        warn(f"There is no file {given}, so that is taken as a text.")
    return [path] if is_file else []


def _texts_of(path: Path, column: str | None, ranks: bool) -> list[tuple[str, ...]]:
    table, found = table_and_inputs(path, None, column, ranks=ranks)
    return list(zip(*(table.columns[index] for index in found), strict=True))
