"""Files of texts, as people save them."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from encoders import samples, tokenizer, write_csv

from infoprune.errors import InputError
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.reading import read_data
from infoprune.stages.data.texts.tokens import signature_of, tokenised

AWKWARD = [
    "NA",
    "=1+1",
    "<b>",
    "null",
    "007",
    "#1 fan",
    'a "quoted" word',
    '"Quoted" first',
    "a, b; c | d",
    "é 中文",
]
ROWS = [(text, "cards") for text in [*AWKWARD, "two\nlines", "a\ttab"]] + samples(12)


def read(path, task="auto", **settings):
    return read_data(make_config({"data": path, **settings}).dataset, {}, task=task, texts=True)


def rows_of(data, split="train"):
    part = data.splits[split]
    labels = [data.classes[label] if data.classes else None for label in part.labels]
    return [(*texts, label) for texts, label in zip(part.samples.texts, labels, strict=True)]


@pytest.mark.parametrize("header", [("text", "label"), ("Customer said", "Intent"), None])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_any_separator_and_header(tmp_path, header, separator, quoting):
    assert (
        rows_of(read(write_csv(tmp_path / "a.csv", ROWS, header, delimiter=separator, quoting=quoting)))
        == ROWS
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_a_spreadsheet_saves_it(tmp_path, encoding):
    body = write_csv(tmp_path / "a.csv", ROWS, ("TEXT", " Label")).read_text("utf-8")
    (tmp_path / "a.csv").write_text(f"Tickets of March,\n,\n{body},\n\n", encoding, newline="\r\n")
    assert rows_of(read(tmp_path / "a.csv")) == ROWS


def test_a_tsv_that_quotes_nothing(tmp_path):
    rows = [('" opens only', "cards"), *ROWS[:10], ('closes "', "money"), ("x", "money")]
    (tmp_path / "a.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in rows), "utf-8")
    assert rows_of(read(tmp_path / "a.tsv")) == rows


def test_a_first_row_is_no_header_just_because_its_label_is_like_a_title(tmp_path):
    rows = [("why", "question"), *samples(9), ("how is it", "question")]
    assert rows_of(read(write_csv(tmp_path / "a.csv", rows, None))) == rows


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "my card\nwhy pay\nQuestion?\ntext\n", ["my card", "why pay", "Question?", "text"]),
        ("a.csv", "hello\nbye now\n" * 3, ["hello", "bye now"] * 3),
        ("a.csv", 'text\nwhy\n""\n\ntext\n', ["why", "", "text"]),
        ("a.csv", "text\nnews | BBC\nmore | CNN\nand | BBC\n", ["news | BBC", "more | CNN", "and | BBC"]),
        ("a.csv", "description\nmy card\n", ["my card"]),
        ("a.csv", ",0\n0,my card\n1,why pay\n", ["my card", "why pay"]),
        ("a.csv", "text,label\ntext,pos\nb,neg\nc,pos\nd,neg\n", ["text", "b", "c", "d"]),
        ("a.csv", "text,spam\na,spam\nb,ham\nc,ham\nd,spam\n", list("abcd")),
        ("a.csv", "a 1,x\na 2,y\na 3,question\na 4,x\n", ["a 1", "a 2", "a 3", "a 4"]),
        ("a.tsv", 'text\tlabel\n"open\tx\nshort\na 6"\ty\nb\tx\n', ['"open', "short", 'a 6"', "b"]),
        ("a.csv", "text,label\na,dev\nb,test\nc,ops\nd,training\n", list("abcd")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*empty texts")
def test_no_row_is_lost_or_invented(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert rows_of(read(tmp_path / name, task="match")) == [(text, None) for text in texts]


def test_a_guess_is_announced_or_refused(tmp_path):
    with pytest.warns(UserWarning, match="line 1 is taken as the header"):
        read(write_csv(tmp_path / "a.csv", samples(9), ("hello there", "greeting")), label_column=2)
    with pytest.raises(InputError, match="Give --label-column, or --task match"):
        read(write_csv(tmp_path / "a.csv", samples(9), ("text", "created")))
    with pytest.warns(UserWarning, match="--input-column 1,2"):
        read(write_csv(tmp_path / "a.csv", [(a, f"so {a}") for a, _ in samples(9)], ("question", "answer")))
    with pytest.raises(InputError, match="line 1: this sample has no label"):
        read(write_csv(tmp_path / "a.csv", [("my pin",), *samples(9)], None))


def test_json_lines_and_parquet_shards(tmp_path):
    records = [{"id": n, "text": text, "label": label, "tags": ["x"]} for n, (text, label) in enumerate(ROWS)]
    (tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, records)) + "\n\n")
    for number, part in enumerate((records[:9], records[9:])):
        path = tmp_path / f"train-0000{number}-of-00002.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), path)
    data = read(tmp_path)
    assert rows_of(data) == rows_of(data, "val") == ROWS


def test_a_json_list_of_records(tmp_path):
    records = [{"text": text, "label": label} for text, label in ROWS]
    (tmp_path / "train.json").write_text(json.dumps(records, indent=2))
    assert rows_of(read(tmp_path)) == ROWS


def test_without_labels(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(["text", *AWKWARD, ""]), "utf-8")
    assert rows_of(read(tmp_path / "a.txt")) == [(text, None) for text in ["text", *AWKWARD]]
    expected = [(text, None) for text, _ in ROWS]
    write_csv(tmp_path / "one.csv", [(text,) for text, _ in ROWS], ["text"])
    write_csv(tmp_path / "ids.csv", [(f"t{n}", text) for n, (text, _) in enumerate(ROWS)], ["key", "text"])
    assert rows_of(read(tmp_path / "one.csv")) == rows_of(read(tmp_path / "ids.csv")) == expected
    assert rows_of(read(write_csv(tmp_path / "a.csv", ROWS), task="match")) == expected
    with pytest.raises(InputError, match="gives no labels"):
        read(tmp_path / "a.txt", task="classify")


def test_pairs(tmp_path):
    rows = [(text, f"or {text}", label) for text, label in samples(9)]
    assert rows_of(read(write_csv(tmp_path / "a.csv", rows, ("Sentence1", "Sentence2", "label")))) == rows
    path = write_csv(tmp_path / "b.csv", rows, ("left", "right", "label"))
    with pytest.raises(InputError, match="FIRST,SECOND"):
        read(path)
    data = read(path, input_column="left,2")
    assert rows_of(data) == rows
    data, taken = tokenised(data, tokenizer(), signature_of(tokenizer(), None))
    expected = tokenizer()(*list(zip(*rows, strict=True))[:2], padding=True, truncation=True)
    found = data.splits["train"].samples.padded(data.splits["train"].rows)
    assert taken.pairs and {name: each.tolist() for name, each in found.items()} == dict(expected)


def test_empty_and_very_long_texts_are_kept_and_reported(tmp_path):
    rows = [("", "cards"), ("pay " * 100_000 + "fee", "money"), ("a " * 21 + "pin", "cards"), *samples(6)]
    with pytest.warns(UserWarning, match="empty texts.*lines: 2"):
        data = read(write_csv(tmp_path / "a.csv", rows))
    assert rows_of(data) == rows
    with pytest.warns(UserWarning, match="1 of the 9 train texts are cut off at 24 tokens"):
        data, _ = tokenised(data, tokenizer(), signature_of(tokenizer(), None))
    assert data.splits["train"].samples.lengths[:3].tolist() == [2, 24, 24]


@pytest.mark.parametrize("blank", ["", "-1"])
def test_test_texts_with_no_labels_are_not_used(tmp_path, blank):
    write_csv(tmp_path / "train.csv", ROWS)
    write_csv(tmp_path / "test.csv", [(text, blank) for text, _ in ROWS])
    with pytest.warns(UserWarning, match="no labels for its test samples"):
        assert list(read(tmp_path).splits) == ["train"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("test.csv", "text,label\nmy pin,fraud\n", "no training sample has: fraud"),
        ("val.csv", "text,label\nmy pin,cards\nwhy,\nhow,cards\n", "line 3: this sample has no label"),
        ("val.csv", "text,label\nmy pin,cards\nyes, no,cards\nhow,cards\n", "line 3: 3 cells"),
        ("val.csv", 'text,label\nmy pin,cards\n"open,cards\nhow,cards\n', "line 3: .* quotation mark"),
        ("val.csv", "text,label\n", "a header but no samples"),
        ("val.csv", " \n", "is empty"),
        ("val.jsonl", '{"text": "a", "label": "cards"}\n[1]\n', "line 2: this is no object"),
        ("val.json", '[{"text": "a"},]', "this is not JSON"),
        ("val.json", '["a"]', "line 1: this is no object"),
        ("val.jsonl", '{"text": "a", "label": ["cards"]}\n', "line 1: .* a sample takes one label"),
        ("val.jsonl", '{"id": "1", "text": ["a"]}\n', "line 1: the text is a list"),
        ("val.parquet", "text,label\n", "no readable Parquet"),
        ("val.txt", "my pin\n", "no labels for its val samples"),
        ("train.tsv", "text\tlabel\n", "for one split"),
    ],
)
def test_faults_are_named(tmp_path, name, content, message):
    write_csv(tmp_path / "train.csv", ROWS)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)
