"""Labels that are no single class, in the forms that people save them in."""

import json

import numpy as np
import pyarrow.parquet
import pytest
from encoders import write_csv

from infoprune.errors import InputError
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.holding_out import held_out
from infoprune.stages.data.reading import read_data

TEXTS = ["so glad to see it", "do not dare", "it is late now", "what a fright", "glad and yet afraid"]
LABELS = [["joy"], ["anger", "fear"], [], ["fear"], ["fear", "joy"]]
NAMES = ["anger", "fear", "joy"]
FLAGS = [[int(name in each) for name in NAMES] for each in LABELS]
WORDS, TAGS = [["Ada", "King", "wrote"], ["#", '"', "Rome"]], [["B-PER", "I-PER", "O"], ["O", "O", "B-LOC"]]
LISTS = {"who is it": ["it is Ada", "it is late"], "where is it": ["in old Rome", "it is late"]}


def read(path, task="auto", gives=None, **settings):
    return read_data(make_config({"data": path, **settings}).dataset, {}, task=task, texts=True, gives=gives)


def saved(folder, suffix, records):
    path = folder / f"a.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        write_csv(path, [each.values() for each in records], [*records[0]])
    return path


@pytest.mark.parametrize(
    ("suffix", "spell"),
    [
        ("csv", lambda own: {"labels": ", ".join(own)}),
        ("csv", lambda own: {"labels": "|".join(own)}),
        ("csv", lambda own: {"labels": own}),
        ("csv", lambda own: {"labels": np.array(own)}),
        ("csv", lambda own: {name: int(name in own) for name in NAMES}),
        ("csv", lambda own: {name: "x" * (name in own) for name in NAMES}),
        ("jsonl", lambda own: {"labels": own}),
        ("jsonl", lambda own: {name: name in own for name in NAMES}),
        ("parquet", lambda own: {"labels": own}),
    ],
)
def test_several_labels(tmp_path, suffix, spell):
    data = read(
        saved(tmp_path, suffix, [{"text": t} | spell(own) for t, own in zip(TEXTS, LABELS, strict=True)])
    )
    assert (data.task, data.classes, data.splits["train"].targets.tolist()) == ("multilabel", NAMES, FLAGS)


@pytest.mark.parametrize(
    ("above", "below", "last"),
    [
        ("Details,Values\n", "", []),
        ("```csv\n", "```\n", []),
        ("", "Total,8.5\n", []),
        ("", "Average:,2.83\n", []),
        ("", "mean,0.5\n", [0.5]),
    ],
)
def test_what_stands_around_a_table_of_scores_is_no_sample(tmp_path, above, below, last):
    (tmp_path / "a.csv").write_text(f"{above}text,score\nso glad,1.5\ndo not,2.25\nit is late,4.75\n{below}")
    assert read(tmp_path / "a.csv").any_targets.ravel().tolist() == [1.5, 2.25, 4.75, *last]


def test_an_odd_cell_is_named_and_costs_no_column(tmp_path):
    rows = [[text, *own, ""] for text, own in zip(TEXTS, FLAGS, strict=True)]
    rows[1][1] = "1.0E+00"
    data = read(write_csv(tmp_path / "a.csv", rows, ["text", *NAMES, "notes"]))
    assert (data.classes, data.any_targets.tolist()) == (NAMES, FLAGS)
    rows[1][1] = "#N/A"
    with pytest.raises(InputError, match="line 3: anger is '#N/A', not 1 or 0"):
        read(write_csv(tmp_path / "a.csv", rows, ["text", *NAMES, "notes"]))


def test_numbered_labels_with_no_header_are_named_by_the_file_beside_them(tmp_path):
    cells = [",".join(str(NAMES.index(name)) for name in own) for own in LABELS if own] * 3
    (tmp_path / "train.tsv").write_text("".join(f"text {n}\t{own}\tid{n}\n" for n, own in enumerate(cells)))
    (tmp_path / "labels.txt").write_text("\n".join([*NAMES, "pride"]))
    with pytest.raises(InputError, match=r"'0,1' is a list.*--task regress"):  # It may be a tenth.
        read(tmp_path)
    data = read(tmp_path, gives="labels")
    assert data.classes == [*NAMES, "pride"]
    assert data.splits["train"].targets.tolist() == [[*own, 0] for own in FLAGS if any(own)] * 3


@pytest.mark.filterwarnings("ignore:.*have no label")
@pytest.mark.parametrize(
    ("cells", "task", "gives", "wanted"),
    [
        ("0.5 -1.25 2 3e1 4", "auto", None, [0.5, -1.25, 2, 30, 4]),
        ("0,5 1,25 2 n/a 4", "auto", None, [0.5, 1.25, 2, 4]),
        ("1 2 3 -1 5", "regress", None, [1, 2, 3, 5]),
        ("-1 0 1 0 1", "auto", "scores", [-1, 0, 1, 0, 1]),
        ("1 2 3 4 5", "auto", "one", [1, 2, 3, 4, 5]),
        ("1 2,500 3 4 5", "regress", None, "line 3: the comma in '2,500' can be read in two ways"),
        ("1.5 2 high 4 5", "auto", None, "line 4: 'high' is no number"),
    ],
)
def test_scores(tmp_path, cells, task, gives, wanted):
    path = write_csv(tmp_path / "a.csv", zip(TEXTS, cells.split(), strict=True), ["text", "score"])
    if isinstance(wanted, str):
        with pytest.raises(InputError, match=wanted):
            read(path, task, gives)
    else:
        assert read(path, task, gives).splits["train"].targets[:, 0].tolist() == wanted


@pytest.mark.parametrize("form", ["conll", "txt", "jsonl", "parquet", "csv"])
def test_tags(tmp_path, form):
    path, pairs = tmp_path / f"a.{form}", [*zip(WORDS, TAGS, strict=True)] * 2
    if form in ("conll", "txt"):
        line = "{}\t{}\r\n" if form == "conll" else "{} NN {}\n"
        blocks = ("".join(map(line.format, *each)) for each in pairs)
        path.write_text("-DOCSTART- -X- O\n\n# id = 1\n" + "\t\n".join(blocks))
    else:
        saved(tmp_path, form, [{"tokens": words, "ner_tags": tags} for words, tags in pairs])
    data = read(path)
    split = data.splits["train"]
    assert data.task == "tag" and [text.words for (text,) in split.samples.texts] == WORDS * 2
    assert [[data.classes[n] for n in each.tags] for each in split.targets] == TAGS * 2


def judged(data, name="train"):
    split = data.splits[name]
    grades = split.targets["relevance"]
    return {split.samples.texts[row]: grade for row, grade in zip(split.rows, grades, strict=True)}


@pytest.mark.parametrize(
    "spell",
    [
        lambda own: [{"passage": text, "relevance": 1 - n} for n, text in enumerate(own)],
        lambda own: [{"passages": own, "labels": [1, 0]}],
        lambda own: [{"positive": own[0], "negatives": own[1:]}],
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_queries_and_passages(tmp_path, suffix, spell):
    data = read(saved(tmp_path, suffix, [{"query": q} | each for q in LISTS for each in spell(LISTS[q])]))
    assert judged(data) == {(q, text): 1 - n for q in LISTS for n, text in enumerate(LISTS[q])}


def test_right_passages_alone_get_their_nearest_rivals_and_queries_are_held_out_whole(tmp_path):
    rows = [{"query": f"on w{n} or w{n + 1}", "positive": f"about w{n}"} for n in range(30)]
    data = read(saved(tmp_path, "csv", rows), gives="embedding")
    grades = judged(data)
    assert len(grades) == 300 and sum(grades.values()) == 30
    assert (grades["on w20 or w21", "about w20"], grades["on w20 or w21", "about w21"]) == (1, 0)
    data, _ = held_out(data, None, 0.2, 0)
    train, val = ({query for query, _ in judged(data, name)} for name in ("train", "val"))
    assert (len(val), len(data.splits["val"]), train & val) == (6, 60, set())
