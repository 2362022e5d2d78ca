"""Draw the tables in `results/` into the README and the docs, between their markers.

A page asks for a table with the lines `<!-- table NAME -->` and `<!-- end -->`.
"""

import json
import re
import statistics
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKED = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.S)
NEAR = 1  # In points of top-1: a peer that loses more is a rival only if all of them do.
FORMS = {"Epochs": ".3g", "Minutes": ".3g", "Divergence": ".3f"}

Row = dict[str, Any]


def redrawn(text: str, results: Path = RESULTS) -> str:
    """Return a page's text with its tables drawn anew. One that has no file stays empty."""
    tables = {path.stem: json.loads(path.read_text("utf-8")) for path in results.glob("*.json")}
    drawings = {name: with_caption(table) for name, table in tables.items()}
    drawings["headline"] = headline(tables["rivals"]["rows"]) if "rivals" in tables else ""
    return MARKED.sub(lambda found: f"{found[1]}\n{drawings.get(found[2], '')}{found[3]}", text)


def with_caption(table: dict[str, Any]) -> str:
    commands = "\n".join(dict.fromkeys(row["command"] for row in table["rows"]))
    return (
        f"{markdown(over_seeds(table['rows']))}"
        f"Measured with infoprune {table['infoprune']} and torch {table['torch']} on {table['machine']}.\n\n"
        f"```sh\n{commands}\n```\n\n"
    )


def over_seeds(rows: list[Row]) -> list[Row]:
    """Put the rows into words, as one wherever the cells before "Seed" are the same."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for number, row in enumerate(rows):
        name = tuple(row.values())[: list(row).index("Seed")] if "Seed" in row else (number,)
        groups.setdefault(name, []).append(row)
    has_several = any(len(group) > 1 for group in groups.values())
    drawn = []
    for group in groups.values():
        cells = {}
        for heading in group[0]:
            if heading == "Seed":
                cells["Seeds"] = str(len(group)) if has_several and group[0]["Seed"] is not None else ""
            elif heading != "command":
                cells[heading] = cell(heading, [row[heading] for row in group if row[heading] is not None])
        drawn.append(cells)
    return drawn


def cell(heading: str, values: list[Any]) -> str:
    """Spell one figure, or the mean and the range of several."""
    if not values or any(isinstance(value, str) for value in values):
        return "; ".join(dict.fromkeys(map(str, values)))
    is_count = all(isinstance(value, int) for value in values)
    form = ",.0f" if is_count else FORMS.get(heading, ".2f")
    unit = "×" if re.search("speed-up|time ratio", heading, re.I) else ""
    mean, low, high = (format(each(values), form) for each in (statistics.mean, min, max))
    return f"{mean}{unit}" if low == high else f"{mean}{unit} ({low} to {high})"


def markdown(rows: list[Row]) -> str:
    """Lay out rows of words, less the columns that are empty."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    headings = [heading for heading in headings if any(row.get(heading) for row in rows)]
    lines = [headings, ["---"] * len(headings), *([row.get(each, "") for each in headings] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def headline(rows: list[Row]) -> str:
    """Set each of our results beside its strongest peer: the fastest that is about as accurate."""

    def outcome(row: Row) -> str:
        return f"{row['Speed-up']:.1f}×, {row['Test top-1']:.2f}"

    drawn = []
    for title, group in groupby(rows, itemgetter("Model, data")):
        start, *others, ours = group
        peers = [each for each in others if not each["Cut"]]
        near = min(start["Test top-1"], ours["Test top-1"]) - NEAR
        least = min(near, max(each["Test top-1"] for each in peers))
        peer = max((each for each in peers if each["Test top-1"] >= least), key=itemgetter("Speed-up"))
        drawn.append(
            {
                "Model, data": title,
                "Top-1": f"{start['Test top-1']:.2f}",
                "infoprune": outcome(ours),
                "With": ours["Method"],
                "The strongest peer": outcome(peer),
                "Which is": peer["Method"],
            }
        )
    return markdown(drawn)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(redrawn(page.read_text("utf-8")), "utf-8")
