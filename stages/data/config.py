"""The settings of the samples."""

from pydantic import StrictBool
from pydantic.types import NonNegativeInt, PositiveFloat

from ..config.fields import Component, Share, setting

NAMED_DATA = ("digits", "cifar10", "cifar100", "svhn", "mnist", "fashion-mnist")


class DataConfig(Component):
    """data"""

    data: str | None = setting(
        None,
        "start",
        "an image folder, a table of images or texts, an .npz, or digits, cifar10, cifar100, svhn, mnist, "
        "fashion-mnist (default: digits)",
    )
    val: str | None = setting(None, "start", "validation samples, as a folder, table or .npz", metavar="PATH")
    test: str | None = setting(None, "start", "test samples, only ever reported on", metavar="PATH")
    val_share: Share = setting(
        0.1, "start", "share held out, up to 5,000 samples, if there is no validation set"
    )
    classes: tuple[str, ...] | None = setting(
        None, "start", "class names in the model's order, or a file with one a line (default: sorted)"
    )
    input_column: str | None = setting(
        None, "start", "a table's column of images or texts; for pairs of texts, FIRST,SECOND", "NAME|N"
    )
    label_column: str | None = setting(
        None, "start", "a table's column of labels or scores; or several, with commas between", "NAME|N"
    )
    white: PositiveFloat | None = setting(
        None, "start", "the value of white in images of more than 8 bits, such as 4095 for 12 bits", "VALUE"
    )
    keep_copies: StrictBool | None = setting(
        None, "start", "count held-out samples that are copies of training samples (default: leave them out)"
    )
    data_dir: str | None = setting(
        None, None, "where named data sets and decoded images are kept (default: ~/.cache/infoprune)"
    )
    loader_workers: NonNegativeInt | None = setting(
        None, None, "processes per worker that read streamed images (default: by core count)"
    )
