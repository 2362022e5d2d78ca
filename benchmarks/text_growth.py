"""How time grows with the number of texts. The model is tiny, so that it hides none of the other work."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from common import medians

from infoprune.stages import run
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.reading import read_data

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from encoders import samples, save_encoder, write_csv


def main(scratch: Path) -> None:
    model = save_encoder(scratch / "hub")

    def reading(table: Path) -> None:
        read_data(make_config({"data": table}), {}, texts=True)

    def whole_run(table: Path) -> None:
        run(model, table, out=tempfile.mkdtemp(dir=scratch), shrink="all", epochs=1, device="cpu")

    for work, count in ((reading, 20_000), (whole_run, 4_000)):
        tables = {size: write_csv(scratch / f"{size}.csv", samples(size)) for size in (count, 10 * count)}
        few, many = medians(
            {f"{size} texts": partial(work, each) for size, each in tables.items()}, 3
        ).values()
        print(f"{work.__name__}: 10× the texts take {many / few:.1f}× the time", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
