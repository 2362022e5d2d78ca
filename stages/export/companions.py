"""The files beside a `transformers` model that prepare its input, and pool its output."""

import json
import math
from pathlib import Path
from typing import Any

from infoprune.errors import InputError
from infoprune.runs.records import Preprocessing
from infoprune.sources.embedding import Embedder

_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_POOLING_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def write_image_processor(folder: Path, taken: Preprocessing) -> None:
    """The run's own preprocessing, which may be for smaller images than the hub's."""
    if taken.bgr or (taken.resize and taken.resize.mode == "contain"):
        raise InputError("No stock image processor can describe this model's input. Export it to ONNX.")
    (height, width), resize = taken.size, taken.resize
    size = {"shortest_edge": resize.to[0] if resize else math.floor(max(taken.size) / (taken.crop or 1))}
    if resize.mode == "exact" if resize else taken.crop is None:
        size = dict(zip(("height", "width"), resize.to if resize else taken.size, strict=True))
    processor = {
        "image_processor_type": "BitImageProcessor",  # It resizes, crops and normalises, and no more.
        "size": size,
        "resample": _RESAMPLING[taken.interpolation],
        "crop_size": {"height": height, "width": width},
        "image_mean": taken.mean,
        "image_std": taken.std,
        "do_convert_rgb": len(taken.mean) == 3,
    }
    write_json(folder / "preprocessor_config.json", processor)


def write_sentence_modules(folder: Path, model: Embedder, width: int, max_length: int) -> None:
    kinds = ["Transformer", "Pooling", *["Normalize"] * model.normalise]
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" if n else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(kinds)
    ]
    flags = {f"pooling_mode_{each}": False for each in _POOLING_FLAGS.values()}
    flags[f"pooling_mode_{_POOLING_FLAGS.get(model.pooling, model.pooling)}"] = True
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | flags)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False})
