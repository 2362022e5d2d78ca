"""The bytes of a stage's files. The same content always gives the same bytes."""

import io
import json
import zipfile
from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from infoprune.runs.records import LogRow, Result

from .atomic import Content


def encoded(files: dict[str, Any]) -> dict[str, Content]:
    """Each by its name's suffix, unless it can be written as it is."""
    forms: dict[str, Any] = {
        ".npy": array_bytes,
        ".npz": _arrays_bytes,
        ".json": json_bytes,
    }
    return {
        name: content
        if isinstance(content, (bytes, PathLike)) or callable(content)
        else forms[PurePath(name).suffix](content)
        for name, content in files.items()
    }


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=1, allow_nan=False, default=to_jsonable_python) + "\n").encode()


def array_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _arrays_bytes(arrays: dict[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    # `np.savez` cannot take every layer's name, such as "file".
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), array_bytes(array), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def log_bytes(log: list[LogRow], result: Result) -> bytes:
    rows = (
        f"{row.step},{row.epoch:.4f},{row.lr:.6g},{row.loss!r},{'' if row.val is None else row.val}"
        + (f",{row.gain:.6g}" if row.gain else "")
        for row in log
    )
    header = f"step,epoch,lr,loss,{next(iter(result.model_extra or ()))}" + (
        ",gain" if log and log[0].gain else ""
    )
    return "\n".join([header, *rows, ""]).encode()
