"""Names as people write them: of splits, classes and files."""

import re
import unicodedata
from functools import lru_cache

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[pg]m|avif|jp2)$", re.IGNORECASE)
CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".tab",
    ".txt",
    ".lst",
    ".list",
    ".xlsx",
    ".parquet",
    ".jsonl",
    ".ndjson",
    ".json",
    *CONLL_SUFFIXES,
)
_FILLERS = "sets?|data(?:set)?|images?|imgs?|split|labels?|list|files?"


def split_named(name: str) -> str | None:
    """The split that `Train`, `val_set` or `testImages` stands for."""
    core = re.sub(rf"{_FILLERS}|[\W_]", "", name.casefold())
    return "val" if core == "dev" else next((key for key in SPLIT_NAMES if core in SPLIT_NAMES[key]), None)


@lru_cache(4096)
def split_mentioned(name: str) -> str | None:
    """As `split_named`, and also among other words, as in `seg_train` or `val2017`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name)
    splits = {split for word in (name, *words) if (split := split_named(word))}
    return splits.pop() if len(splits) == 1 else None


def likeness(name: str) -> str:
    """Equal for class names that differ only by letter case, spacing, Unicode form or leading zeros."""
    plain = re.sub(
        r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", unicodedata.normalize("NFKC", name).casefold()
    ).strip()
    if re.fullmatch(r"-?[0-9]{1,18}", name.strip()):
        return str(int(name))
    return plain or name
