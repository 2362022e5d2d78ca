"""The forms that samples come in."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from infoprune.registry import Registry

from ..labels import Wanted
from ..splits import Data


@dataclass(frozen=True)
class Source:
    path: Path  # It exists.
    role: str  # The split that samples belong to if the source has no splits of its own.
    input_column: str | None
    label_column: str | None
    wanted: Wanted


# Those of images. They are tried in order, each under the words that an error uses for it. A reader
# returns None for what is not its format.
FORMATS: Registry[Callable[[Source], Data | None]] = Registry(
    "formats",
    __name__,
    {
        "a data set's official files": "published:read",
        "a flat folder of images": "folders:read_flat",
        "a table of labels": "listed:read_images",
        "a folder of images": "folders:read",
        "an .npz": "npz:read",
    },
)
