"""The files beside a `transformers` model that prepare its input, and pool its output."""

import json
import math
import re
from pathlib import Path
from typing import Any

from infoprune.errors import InputError
from infoprune.runs.records import Preprocessing
from infoprune.sources.form import Form
from infoprune.sources.sentence_files import ENCODER_FILE, POOLINGS

_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def write_image_processor(folder: Path, taken: Preprocessing) -> None:
    """The run's own preprocessing, which may be for smaller images than the hub's."""
    is_scaled_only = {*taken.mean} == {0} and {*taken.std} == {1}
    is_deep = taken.white not in (None, 255)  # A stock processor would cut such pixels to 8 bits.
    if is_deep or (taken.bgr and not is_scaled_only) or (taken.resize and taken.resize.mode == "contain"):
        raise InputError("No stock image processor can describe this model's input. Export it to ONNX.")
    (height, width), resize = taken.size, taken.resize
    size = {"shortest_edge": resize.to[0] if resize else math.floor(max(taken.size) / (taken.crop or 1))}
    if resize.mode == "exact" if resize else taken.crop is None:
        size = dict(zip(("height", "width"), resize.to if resize else taken.size, strict=True))
    processor = {  # Both resize and crop. Bit's then normalises, and MobileViT's reverses the channels.
        "image_processor_type": "MobileViTImageProcessor" if taken.bgr else "BitImageProcessor",
        "size": size,
        "resample": _RESAMPLING[taken.interpolation],
        "crop_size": {"height": height, "width": width},
        "image_mean": taken.mean,
        "image_std": taken.std,
        "do_convert_rgb": len(taken.mean) == 3,
    }
    write_json(folder / "preprocessor_config.json", processor)


def write_sentence_files(folder: Path, form: Form, width: int, max_length: int) -> None:
    """The files that the model came with, or for an encoder that had none, those that say the same."""
    files = dict(form.files)
    if form.pooling and not files:
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | (
            {"Normalize": "2_Normalize"} if form.normalise else {}
        )
        files["modules.json"] = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(paths.items())
        ]
        flags = {f"pooling_mode_{flag}": mode == form.pooling for mode, flag in POOLINGS.items()}
        files["1_Pooling/config.json"] = {"word_embedding_dimension": width} | flags
    if files:
        files[ENCODER_FILE] = files.get(ENCODER_FILE, {}) | {"max_seq_length": max_length}
    for name, content in files.items():
        if not re.fullmatch(r"(\w+/)?\w+\.json", name):  # The names come from a hub, or from a run folder.
            raise InputError(f"The model has a file {name!r}, which an export cannot hold.")
        write_json(folder / name, content)
