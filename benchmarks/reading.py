"""How the time to read a table grows with its rows. The image files are empty: none is decoded."""

import argparse
from functools import partial
from pathlib import Path

from common import medians, scratch
from results import record

from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.reading import read_data

KINDS = {  # The first column's heading, and its cells.
    "Images' paths": ("image", "images/p{}.jpg"),
    "Images' bare ids": ("image", "p{}"),
    "Texts": ("text", "My card number {} has still not arrived"),
}


def write_tables(rows: int) -> dict[str, Path]:
    (images := scratch() / "images").mkdir()
    for row in range(rows):
        (images / f"p{row}.jpg").touch()
    tables = {kind: images.with_name(f"{number}.csv") for number, kind in enumerate(KINDS)}
    for kind, (heading, cell) in KINDS.items():
        lines = (f"{cell.format(row)},c{row % 100}\n" for row in range(rows))
        tables[kind].write_text(f"{heading},label\n{''.join(lines)}")
    return tables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    sizes = {"few": write_tables(options.rows // 10), "many": write_tables(options.rows)}
    for kind in KINDS:
        configs = {size: make_config({"data": tables[kind]}).dataset for size, tables in sizes.items()}
        times = medians(
            {size: partial(read_data, each, {}, texts=kind == "Texts") for size, each in configs.items()}, 3
        )
        figures = {
            "Seconds": times["many"],
            "Time ratio to a tenth of the rows": times["many"] / times["few"],
        }
        record("reading", {"The table lists": kind, "Rows": options.rows} | figures)
