"""Images with no labels: a folder of them, or one such folder for each split."""

from ..images.files import FileImages
from ..images.listing import entries, images_below, own_images
from ..labels import unlabelled
from ..names import IMAGE_SUFFIX, split_named
from ..splits import Data
from . import Source
from .listed import tables_in


def read(source: Source) -> Data | None:
    """Unless labels are unwanted, anything that could give them leaves the folder to the other readers."""
    root = source.path
    if not root.is_dir():
        return None
    children = entries(root, folders=True)
    splits = {split: each for each in children if (split := split_named(each.name))}
    folders = splits if "train" in splits else {source.role: root}
    could_be_labelled = tables_in(root) or any(entries(each, folders=True) for each in folders.values())
    if source.wants_labels and (could_be_labelled or not own_images(next(iter(folders.values())))):
        return None
    found = {split: images_below(folder) for split, folder in folders.items()}
    if not all(any(IMAGE_SUFFIX.search(path.name) for path in paths) for paths in found.values()):
        return None
    return unlabelled({split: FileImages(paths) for split, paths in found.items()})
