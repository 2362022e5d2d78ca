"""Quality against measured speed for text models.

A classifier's quality is its test top-1. An embedding model's is the share of test texts whose nearest
training text has their intent; its run sees no labels.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from common import finish, flags_of, seconds
from onnxruntime import InferenceSession
from plain import first_layers, layers_of, plain_int8
from results import record
from transformers import AutoTokenizer
from workbench import Workbench

from infoprune import load

COLUMNS = ["Model", "Method", "Cut", "Epochs", "Minutes", "Speed-up", "Quality"]


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    data: str
    speedup: float  # The target in float32,
    int8_speedup: float  # and in int8.
    layers: int  # That give about those.


CASES = {
    "distilbert": Case(
        "DistilBERT", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2", 2.5, 6, 2
    ),
    "minilm": Case("MiniLM", "sentence-transformers/all-MiniLM-L6-v2", "banking77", 2, 4, 3),
}


class Rows:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.case, self.embeds = options, CASES[options.model], options.model == "minilm"
        self.settings = {
            "model": f"hf:{self.case.source}",
            "data": options.data / self.case.data,
            "device": "cpu",
        }
        self.settings |= {"runtime": "onnx", "latency_threads": 1, "task": "match" if self.embeds else "auto"}
        self.bench = Workbench(self.settings)

    def start(self) -> None:
        self._report("The starting model", self.bench.clock.start.content, {"Speed-up": 1.0})

    def plain_int8(self) -> None:
        self._report("ONNX Runtime's int8", plain_int8(self.bench, self.bench.clock.start.content))

    def all(self) -> None:
        self._own("all", {"shrink": ["all"], "speedup": self.case.speedup})

    def deploy(self) -> None:
        self._own("deploy", {"preset": "deploy", "speedup": self.case.int8_speedup})

    def first_layers(self) -> None:
        """Keep the first layers, and distil them as we do."""
        bench, epochs = self.bench, self.options.peer_epochs
        model = first_layers(bench.original, self.case.layers)
        minutes = seconds(lambda: bench.method.recover.retrain(bench.stage, model, epochs)) / 60
        work = {
            "Cut": f"{self.case.layers} of {len(layers_of(model))} layers kept",
            "Epochs": epochs,
            "Minutes": minutes,
        }
        content = bench.clock.serve(model).content
        self._report("The first layers", content, work)
        self._report("The first layers, in ONNX Runtime's int8", plain_int8(bench, content))

    def _own(self, name: str, flags: dict[str, Any]) -> None:
        given = {each: getattr(self.options, each) for each in ("epochs", "minutes", "round_size")}
        done = finish(self.options.out / f"{self.options.model}-{name}", **self.settings | given | flags)
        if done.result.file:
            content = done.files.read(done.result.stage, done.result.file)
        else:
            content = self.bench.clock.serve(load(done.files.path)).content
        self._report(
            flags_of(flags), content, {"Cut": done.cut, "Epochs": done.epochs, "Minutes": done.minutes}
        )

    def _report(self, method: str, content: bytes, known: dict[str, Any] | None = None) -> None:
        quality = self._neighbours(content) if self.embeds else self.bench.metric(content, "test")
        row = {"Model": self.case.name, "Method": method, "Speed-up": self.bench.speedup(content, 3)}
        record(
            self.options.table, dict.fromkeys(COLUMNS) | row | {"Quality": quality} | (known or {}), keys=2
        )

    def _neighbours(self, content: bytes) -> float:
        session, tokenizer = InferenceSession(content), AutoTokenizer.from_pretrained(self.case.source)

        def embed(text: str) -> np.ndarray:
            tokens = tokenizer(text, return_tensors="np")
            return session.run(None, {each.name: tokens[each.name] for each in session.get_inputs()})[0][0]

        vectors, intents = {}, {}
        for split in ("train", "test"):
            with (self.settings["data"] / f"{split}.csv").open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            vectors[split] = np.stack([embed(row["text"]) for row in rows])
            intents[split] = np.array([row["category"] for row in rows])
        nearest = (vectors["test"] @ vectors["train"].T).argmax(1)
        return 100 * float(np.mean(intents["train"][nearest] == intents["test"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("rows", nargs="+", choices=["start", "plain-int8", "all", "deploy", "first-layers"])
    parser.add_argument("--data", type=Path, required=True, help="holds the folders sst2 and banking77")
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--round-size", type=int)
    parser.add_argument("--peer-epochs", type=float, default=3, help="to take as long as our whole run")
    parser.add_argument("--table", default="texts", help="the one that gets the rows")
    parser.add_argument("--out", type=Path, default=Path("output/texts"))
    options = parser.parse_args()
    rows = Rows(options)
    for row in options.rows:
        getattr(rows, row.replace("-", "_"))()
