"""Images with no labels: a folder of them, or one such folder for each split."""

from ..images.files import FileImages
from ..images.listing import entries, images_below
from ..labels import unlabelled
from ..names import IMAGE_SUFFIX, split_named
from ..splits import Data
from . import Source
from .folders import split_folders
from .listed import tables_in


def read(source: Source) -> Data | None:
    """Unless labels are unwanted, anything that could give them leaves the folder to the other readers."""
    root = source.path
    if not root.is_dir():
        return None
    folders = split_folders(root) or {source.role: root}
    tables = [each for each in tables_in(root) if each.stem.upper() not in ("README", "LICENSE")]
    if any(split_named(each.stem) for each in tables):
        return None  # They say which images are held out.
    has_classes = any(entries(each, folders=True) for each in folders.values())
    if source.wants_labels and (tables or has_classes):
        return None
    found = {split: images_below(folder) for split, folder in folders.items()}
    if not all(any(IMAGE_SUFFIX.search(path.name) for path in paths) for paths in found.values()):
        return None
    return unlabelled({split: FileImages(paths) for split, paths in found.items()})
