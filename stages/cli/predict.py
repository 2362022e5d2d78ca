"""`infoprune predict`."""

import csv
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from infoprune.errors import InputError
from infoprune.runs.reader import RunFiles

from ..config.parsing import make_config
from ..console import as_text, say
from ..language.serving import Continuer
from ..model.starting import own_architecture
from ..serving.predictor import Predictor
from .choosing import chosen_stage, refuse_own_task


def main(arguments: Namespace) -> int:
    given, files, out = make_config(arguments.settings), RunFiles(arguments.folder), sys.stdout
    faults: list[InputError] = []
    refuse_own_task(files)
    if arguments.new_tokens is not None and (arguments.new_tokens < 1 or not files.run().generation):
        raise InputError("--new-tokens is for a language model, and must be at least 1.")
    stage = chosen_stage(arguments, files, say)
    with redirect_stdout(sys.stderr):  # The user's model may print.
        own = (
            own_architecture(given.source.architecture, files.run().architecture)
            if given.source.architecture
            else None
        )
        predictor = (
            Continuer(files, stage, arguments.new_tokens)
            if files.run().generation
            else Predictor(files, stage, own)
        )
        rows = _rows(predictor, arguments.inputs, given.dataset.input_column, faults)
        if arguments.json:
            print(json.dumps([dict(zip(predictor.columns, row, strict=True)) for row in rows]), file=out)
        else:
            writer = csv.writer(out, lineterminator="\n")
            writer.writerow(predictor.columns)
            writer.writerows(
                [as_text(each) if isinstance(each, str) else each for each in row] for row in rows
            )
    return 2 if faults else 0


def _rows(
    predictor: Predictor | Continuer, inputs: list[str], column: str | None, faults: list[InputError]
) -> Iterator[list[Any]]:
    @contextmanager
    def going_on() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            faults.append(error)
            say(f"error: {error}")

    for given in inputs:
        with going_on():
            for sample in predictor.samples_in(given, column):
                with going_on():
                    yield from predictor.rows(sample.name, sample.read())
