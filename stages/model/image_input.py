"""The preprocessing that a model gets: flags first, then what its source knows, then what suits the data."""

from typing import Any

from infoprune.errors import InputError
from infoprune.runs.records import Preprocessing

from ..data.images.preprocessing import MAX_SIDE, scaled
from ..data.splits import Images
from .config import ModelConfig

_COLOUR = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_LARGEST_NATIVE_SIDE = 256


def preprocessing_for(
    config: ModelConfig, known: dict[str, Any], images: Images | None, channels: int
) -> Preprocessing:
    shape = images.shape() if images else None
    ready = images is not None and images.normalised
    native = shape[1:] if shape and (ready or max(shape[1:]) <= _LARGEST_NATIVE_SIDE) else None
    size = config.image_size or (native if ready else None) or known.get("size") or native or (224, 224)
    if max(size) > MAX_SIDE:
        raise InputError(f"An image size of {max(size)} is over the limit of {MAX_SIDE}. Lower --image-size.")
    defaults = _COLOUR if channels == 3 else {"mean": (0.5,), "std": (0.5,)}
    defaults = {"mean": (0.0,), "std": (1.0,)} if ready else defaults | known
    if len(defaults["mean"]) not in (1, channels):  # The hub's are for a first layer that was replaced.
        defaults = {"mean": (0.5,), "std": (0.5,)}
    per_channel = {}
    for name in ("mean", "std"):
        values = tuple(float(value) for value in getattr(config, name) or defaults[name])
        if len(values) not in (1, channels):
            raise InputError(f"--{name} has {len(values)} values, but the model takes {channels} channels.")
        per_channel[name] = values * (channels // len(values))
    size, crop, resize = (size[0], size[-1]), known.get("crop", 1.0), known.get("resize")
    tight = shape is not None and max(shape[1:]) <= min(size)
    if ready or (crop and tight and (not resize or size != known["size"])):
        # At a size that the hub does not define, small images have no margin to crop away.
        crop, resize = crop and 1.0, None
    elif resize and size != known["size"]:
        resize = scaled(resize, known["size"], size, crop)
    interpolation, bgr = known.get("interpolation", "bilinear"), known.get("bgr", False) and not ready
    return Preprocessing(size, per_channel["mean"], per_channel["std"], crop, interpolation, resize, bgr)
