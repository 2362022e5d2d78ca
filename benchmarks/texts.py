"""Quality against measured speed for text models. Finished runs are not repeated.

Each `all` row is followed by the same model in int8, and `deploy` cuts that model further for int8. An
embedding model's quality is the share of test texts whose nearest training text has their intent; its run
sees no labels.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from common import print_hardware, seconds
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor, nn
from transformers import AutoTokenizer

from infoprune import load
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import last_held
from infoprune.stages import run
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.reading import read_data
from infoprune.stages.data.texts.tokens import Tokens
from infoprune.stages.setup.assembly import assemble
from infoprune.stages.store.stage import Stage
from infoprune.stages.tasks.evaluation import file_logits
from infoprune.stages.workers.group import Workers

MODELS = {  # The model, its data, the speed-ups in float32 and int8, and the layers that give about those.
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2", 2.5, 6, 2),
    "bert": ("google-bert/bert-base-uncased", "banking77", 4, 10, 3),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "banking77", 2, 4, 3),
}


class Passing(nn.Module):
    def forward(self, states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        return states


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        name, data, self.speedup, self.int8_speedup, self.layers = MODELS[options.model]
        self.options, self.embeds = options, options.model == "minilm"
        self.settings = {"model": f"hf:{name}", "data": options.data / data, "runtime": "onnx"}
        self.settings |= {"latency_threads": 1, "task": "match" if self.embeds else "auto"}
        if options.model == "bert":
            start = run(out=options.out / "bert-start", stop_after="score", **self.settings)
            self.settings["weights"] = start / "stage_00/model.safetensors"
        config, workers = (
            make_config(self.settings | {"out": tempfile.mkdtemp()}),
            Workers(torch.device("cpu")),
        )
        folder, self.record, self.method = assemble(config, {}, workers)
        self.stage, self.stopwatch = Stage(1, folder, workers), self.method.target.stopwatch
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.labelled = read_data(config.model_copy(update={"task": "auto"}), {}, texts=True)

    def outputs(self, content: bytes, split: str) -> np.ndarray:
        texts = self.labelled.splits[split].samples.texts
        tokens = Tokens(texts, self.tokenizer, self.record.preprocessing)
        return file_logits(content, False)(tokens.padded(np.arange(len(texts)))).numpy()

    def quality(self, content: bytes) -> float:
        labels = {name: split.labels for name, split in self.labelled.splits.items()}
        test = self.outputs(content, "test")
        if not self.embeds:
            return 100 * float(np.mean(test.argmax(1) == labels["test"]))
        nearest = (test @ self.outputs(content, "train").T).argmax(1)
        return 100 * float(np.mean(labels["train"][nearest] == labels["test"]))

    def report(self, name: str, content: bytes) -> None:
        """With ONNX Runtime's transformer fusions too, for every row alike."""
        plain, fused = (
            self.stopwatch.against_start(self.stopwatch.start._replace(content=each), 3).speedup
            for each in (content, with_fusions(content))
        )
        print(
            f"{name}: {plain:.2f}×, {fused:.2f}× with fusions, quality {self.quality(content):.2f}",
            flush=True,
        )

    def start(self) -> None:
        self.report("start", self.stopwatch.start.content)

    def int8(self) -> None:
        self.report("int8 alone", plain_int8(self.stopwatch.start.content))

    def all(self) -> None:
        out = self.timed_run("all", shrink="all", speedup=self.speedup).path
        self.report("all", self.stopwatch.clock.serve(load(out), self.method.example).content)
        again = self.settings | {"model": out, "weights": None, "remove": 0, "quantize": "int8", "epochs": 0}
        self.report("all, in int8", RunFiles(run(out=f"{out}-int8", **again)).read(1, "model.onnx"))

    def deploy(self) -> None:
        cut = RunFiles(self.options.out / f"{self.options.model}-all")
        speedup = round(self.int8_speedup / last_held(cut.results()).speedup, 2)
        files = self.timed_run("deploy", model=cut.path, weights=None, preset="deploy", speedup=speedup)
        self.report("deploy", files.read(last_held(files.results()).stage, "model.onnx"))

    def timed_run(self, name: str, **settings: Any) -> RunFiles:
        began, options = time.monotonic(), self.options
        settings |= {"epochs": options.epochs, "minutes": options.minutes, "round_size": options.round_size}
        files = RunFiles(run(out=options.out / f"{options.model}-{name}", **self.settings | settings))
        epochs, minutes = last_held(files.results()).epochs, (time.monotonic() - began) / 60
        print(f"{name}: {epochs:g} epochs, {minutes:.0f} minutes in this process")
        return files

    def first_layers(self) -> None:
        model, recovery = copy.deepcopy(self.method.original), self.method.recovery
        blocks = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
        for index in range(self.layers, len(blocks)):
            blocks[index] = Passing()
        taken = seconds(lambda: recovery.recover(self.stage, model, self.options.peer_epochs))
        print(f"the first layers: {self.options.peer_epochs:g} epochs, {taken / 60:.0f} minutes")
        content = self.stopwatch.clock.serve(model, self.method.example).content
        self.report(f"the first {self.layers} layers", content)
        self.report(f"the first {self.layers} layers, in int8", plain_int8(content))


def with_fusions(content: bytes) -> bytes:
    model = onnx.load_from_string(content)
    inputs = copy.deepcopy(list(model.graph.input))
    fused = optimize_model(model, "bert", opt_level=0).model
    kept = {each.name for each in fused.graph.input}
    fused.graph.input.extend(each for each in inputs if each.name not in kept)  # It drops unused ones.
    return fused.SerializeToString()


def plain_int8(content: bytes) -> bytes:
    """ONNX Runtime's dynamic quantiser, per channel and in 8 bits."""
    model = onnx.load_from_string(content)
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, path := Path(folder, "int8.onnx"), ["MatMul"], per_channel=True)
        return path.read_bytes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("rows", nargs="+", choices=["start", "int8", "all", "deploy", "first-layers"])
    parser.add_argument("--data", type=Path, required=True, help="holds the folders sst2 and banking77")
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--round-size", type=int)
    parser.add_argument("--peer-epochs", type=float, default=3, help="to take as long as our whole run")
    parser.add_argument("--out", type=Path, default=Path("output/texts"))
    options = parser.parse_args()
    print_hardware("cpu")
    bench = Bench(options)
    for row in options.rows:
        getattr(bench, row.replace("-", "_"))()
