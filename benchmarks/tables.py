"""How the time to read a table of labels grows with its rows. The image files are empty: none is decoded."""

import tempfile
from functools import partial
from pathlib import Path

from common import medians

from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.reading import read_data

FORMS = {"paths": "images/{}.jpg", "bare ids": "{}"}
SIZES = (10_000, 100_000)


def main(scratch: Path) -> None:
    tasks = {}
    for rows in SIZES:
        (images := scratch / str(rows) / "images").mkdir(parents=True)
        for row in range(rows):
            (images / f"p{row}.jpg").touch()
        for name, form in FORMS.items():
            table = images.with_name(f"{name}.csv")
            table.write_text(
                "image,label\n" + "".join(f"{form.format(f'p{n}')},c{n % 100}\n" for n in range(rows))
            )
            tasks[f"{name}, {rows}"] = partial(read_data, make_config({"data": table}), {})
    times = medians(tasks, 5)
    for name in FORMS:
        print(
            f"{name}: 10× the rows take {times[f'{name}, {SIZES[1]}'] / times[f'{name}, {SIZES[0]}']:.1f}× "
            "the time"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
