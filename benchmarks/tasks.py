"""A tagger, a model with several labels and a reranker: quality on test data against speed.

A run sees no test data. Its exported files are judged and timed here, in ONNX Runtime on one thread.
Given again, a command only times the files anew.
"""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from common import fine_tuned, finish, flags_of, medians
from results import record
from seqscore.scoring import score_label_sequences
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import average_precision_score, ndcg_score
from tokenizers import Encoding, Tokenizer

from infoprune.stages.cli import main as infoprune

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
TIMED_SAMPLES = 100
ARTICLES = {"test": slice(10), "val": slice(10, 14), "train": slice(14, None)}
CANDIDATES = {"test": 10, "val": 10, "train": 4}

Rows = list[dict[str, Any]]


def wnut17(folder: Path, split: str) -> Rows:
    blocks = (folder / f"wnut17/{split}.conll").read_text("utf-8").replace("\t\n", "\n").split("\n\n")
    sentences = ([line.split("\t") for line in block.split("\n") if "\t" in line] for block in blocks)
    return [dict(zip(("tokens", "tags"), zip(*each, strict=True), strict=True)) for each in sentences if each]


def entity_f1(rows: Rows, encoded: list[Encoding], logits: list[np.ndarray], classes: list[str]) -> float:
    found = [
        [
            classes[own[span[0]].argmax()] if (span := tokens.word_to_tokens(word)) else "O"
            for word in range(len(row["tokens"]))
        ]
        for row, tokens, own in zip(rows, encoded, logits, strict=True)
    ]
    return score_label_sequences(found, [row["tags"] for row in rows], "BIO", repair="conlleval")[0].f1


def goemotions(folder: Path, split: str) -> Rows:
    names = (folder / "goemotions/labels.txt").read_text().split()
    lines = (folder / f"goemotions/{split}.tsv").read_text("utf-8").strip().split("\n")
    return [
        {"text": text, "labels": [names[int(number)] for number in numbers.split(",")]}
        for text, numbers, _ in (line.split("\t") for line in lines)
    ]


def mean_precision(rows: Rows, _: list[Encoding], logits: list[np.ndarray], classes: list[str]) -> float:
    return average_precision_score([[name in row["labels"] for name in classes] for row in rows], logits)


def xquad(folder: Path, split: str) -> Rows:
    """Give each question the paragraphs that TF-IDF finds. Only test says which is its own."""
    articles = json.loads((folder / "xquad/xquad.en.json").read_text("utf-8"))["data"]
    random.Random(0).shuffle(articles)
    paragraphs = [each for article in articles[ARTICLES[split]] for each in article["paragraphs"]]
    texts, words = [each["context"] for each in paragraphs], TfidfVectorizer(sublinear_tf=True)
    vectors, rows = words.fit_transform(texts), []
    for own, question in ((n, each["question"]) for n, one in enumerate(paragraphs) for each in one["qas"]):
        nearness = (words.transform([question]) @ vectors.T).toarray()[0]
        nearness[own] += split == "test"  # A reranker cannot be judged on a list that lacks the answer.
        best = np.sort(np.argsort(-nearness, kind="stable")[: CANDIDATES[split]])
        judged = {"labels": [int(n == own) for n in best]} if split == "test" else {}
        rows.append({"query": question, "passages": [texts[n] for n in best]} | judged)
    return rows


def ndcg(rows: Rows, _: list[Encoding], scores: list[np.ndarray], _classes: list[str]) -> float:
    return ndcg_score([row["labels"] for row in rows], np.reshape(scores, (len(rows), -1)), k=10)


@dataclass(frozen=True)
class Work:
    name: str
    model: str
    task: str | None  # What it is fine-tuned for first. None for a model that comes trained.
    metric: str
    speedup: float
    rows: Callable[[Path, str], Rows]
    inputs: Callable[[dict[str, Any]], list[Any]]  # What the tokenizer is given for a row.
    judge: Callable[[Rows, list[Encoding], list[np.ndarray], list[str]], float]


WORKS = {
    "wnut17": Work(
        "BERT, WNUT-17",
        "dslim/bert-base-NER",
        "tag",
        "Entity F1",
        3,
        wnut17,
        lambda row: [row["tokens"]],
        entity_f1,
    ),
    "goemotions": Work(
        "DistilBERT, GoEmotions",
        "distilbert/distilbert-base-uncased",
        "multilabel",
        "mAP",
        3,
        goemotions,
        lambda row: [row["text"]],
        mean_precision,
    ),
    "xquad": Work(
        "MiniLM reranker, XQuAD with no labels",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        None,
        "NDCG@10",
        2,
        xquad,
        lambda row: [(row["query"], passage) for passage in row["passages"]],
        ndcg,
    ),
}


class Served:
    """A stage's ONNX file and tokenizer, with the test samples."""

    def __init__(self, run: Path, stage: int, path: Path, work: Work, rows: Rows) -> None:
        tokenizer = path.with_suffix(".tokenizer.json")
        if not tokenizer.exists() and infoprune(["export", str(run), f"--stage={stage}", f"--to={path}"]):
            raise SystemExit(1)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, settings)
        self.work, self.rows, self.kept = work, rows, path.with_suffix(f".quality{len(rows)}")
        encode = partial(
            Tokenizer.from_file(str(tokenizer)).encode_batch, is_pretokenized="tokens" in rows[0]
        )
        self.encoded = [encode([each])[0] for row in rows for each in work.inputs(row)]

    def outputs(self, encoded: list[Encoding]) -> list[np.ndarray]:
        names = [each.name for each in self.session.get_inputs()]
        feeds = ({name: np.array([getattr(each, FIELDS[name])]) for name in names} for each in encoded)
        return [self.session.run(None, feed)[0][0] for feed in feeds]

    def quality(self) -> float:
        if not self.kept.exists():
            classes = json.loads(self.session.get_modelmeta().custom_metadata_map["classes"])
            found = self.work.judge(self.rows, self.encoded, self.outputs(self.encoded), classes)
            self.kept.write_text(str(100 * found))
        return float(self.kept.read_text())


def measure(options: argparse.Namespace) -> None:
    work, home = WORKS[options.work], options.out / options.work

    def shuffled(split: str) -> Rows:
        rows = work.rows(options.data, split)
        return random.Random(0).sample(rows, len(rows))

    (home / "data").mkdir(parents=True, exist_ok=True)
    for split, most in {"train": options.train_size, "val": options.val_size}.items():
        (home / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, shuffled(split)[:most])), "utf-8")
    given = {
        name: getattr(options, name)
        for name in ("stages", "minutes", "epochs", "round_size", "rounds", "batch_size")
    }
    flags = {"shrink": options.shrink, "speedup": work.speedup} | {k: v for k, v in given.items() if v}
    name = "-".join(flags_of(flags).strip("`").replace("--", "").split())
    settings = {"model": f"hf:{work.model}", "data": home / "data", "device": "cpu"}
    if work.task:
        settings = fine_tuned(home / "start", settings | {"task": work.task})
    done = finish(home / name, runtime="onnx", latency_threads=1, **settings | flags)

    test = shuffled("test")[: options.test_size]
    start = Served(done.files.path, 0, home / "start.onnx", work, test)
    result = Served(done.files.path, done.result.stage, home / f"{name}.onnx", work, test)
    before, after = start.quality(), result.quality()
    timed = random.Random(0).sample(start.encoded, TIMED_SAMPLES)
    seconds = medians({"start": partial(start.outputs, timed), "result": partial(result.outputs, timed)}, 3)
    row = {"Model, data": work.name, "Method": flags_of(flags), "Minutes": done.minutes}
    row |= {"Epochs": done.epochs, "Speed-up": seconds["start"] / seconds["result"], "Metric": work.metric}
    record("tasks", row | {"Tested on": len(test), "Start": before, "Result": after}, keys=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--data", type=Path, required=True, help="holds wnut17, goemotions and xquad")
    parser.add_argument("--shrink", nargs="+", default=["all"])
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--stages", type=int)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--round-size", type=int)
    for split in ARTICLES:
        parser.add_argument(f"--{split}-size", type=int, help="take only this many texts or queries")
    parser.add_argument("--out", type=Path, default=Path("output/tasks"))
    measure(parser.parse_args())
