"""SmolLM2-135M with a fifth of its layers' weights cut on WikiText-2, by infoprune and by block influence.

`infoprune` makes the run, `untrained` its cut alone, and `shortgpt` the rival with the same training.
`table` tests those that were made, and `quantised` the GGUF files.
Each step keeps its result in --out. Every figure comes from `transformers` or llama.cpp, on exported models.
"""

import argparse
import csv
import json
import math
import random
import shutil
from pathlib import Path

import torch
import transformers
from common import Finished, finish, flags_of
from results import record
from torch.nn import functional
from workbench import Workbench

import infoprune
from infoprune.backends.generation_clock import GenerationClock
from infoprune.forward.kernels import FastLinear
from infoprune.language.head import LABELS, UNCOUNTED
from infoprune.language.notes import round_as_stored
from infoprune.moves.plans import replay
from infoprune.runs.loading import load_unwrapped
from infoprune.runs.records import Cut
from infoprune.stages.language.exporting import export_causal_folder
from infoprune.stages.language.passages import Passage, batch_of, grouped
from infoprune.stages.language.samples import drawn
from infoprune.stages.training.deadline import Deadline
from infoprune.stages.workers.seeds import generator

MODEL, WINDOW = "HuggingFaceTB/SmolLM2-135M", 512
LAYERS_CUT = 6  # Of 30.
PARAMS_CUT = 0.157  # The same weights as a share of all, with the embeddings.


def settings_of(options: argparse.Namespace) -> dict:
    return {"shrink": options.shrink, "cut_params": PARAMS_CUT, "minutes": options.minutes}


def inputs_of(options: argparse.Namespace) -> dict:
    """The run sees no test data."""
    (folder := options.out / "data").mkdir(parents=True, exist_ok=True)
    shutil.copy(options.data / "wikitext2/train.txt", folder)
    return {"model": f"hf:{MODEL}", "data": folder, "device": "cpu", "val_share": 0.015}


def ours(options: argparse.Namespace) -> Finished:
    return finish(options.out / "run", **inputs_of(options), **settings_of(options))


@torch.no_grad()
def influences(model, passages) -> torch.Tensor:
    """One minus the mean cosine between each layer's input and output (Men et al., arXiv 2403.03853)."""
    found = {layer: [] for layer in model.model.layers}

    def note(layer, args, output) -> None:
        output = output[0] if isinstance(output, tuple) else output
        found[layer].append(1 - functional.cosine_similarity(args[0], output, -1).flatten())

    hooks = [layer.register_forward_hook(note) for layer in found]
    with FastLinear():
        for each in passages:
            model.model(torch.tensor(each.ids[None]))
    for hook in hooks:
        hook.remove()
    return torch.stack([torch.cat(each).mean() for each in found.values()])


def rival(options: argparse.Namespace) -> None:
    """It chooses on the same mix of texts, and gets our distillation for as long."""
    seconds, bench = 60 * ours(options).training_minutes, Workbench(inputs_of(options) | settings_of(options))
    scores = influences(bench.original, drawn(bench.trainer.feed, 2048, generator(0)))
    cut = Cut.removing([f"model.layers.{each}" for each in scores.argsort()[:LAYERS_CUT].tolist()])
    model = replay(bench.original, [cut], bench.example)
    (options.out / "shortgpt.json").write_text(json.dumps([*cut.changes]))
    export_causal_folder(model, options.out / "shortgpt")
    bench.method.recover.retrain(
        bench.stage, model, 1, deadline=Deadline(bench.stage.overall.elapsed + seconds)
    )
    round_as_stored(model)
    export_causal_folder(model, options.out / "shortgpt-trained")


def untrained(options: argparse.Namespace) -> None:
    """Our cut again, with its refit and no training."""
    run, bench = ours(options), Workbench(inputs_of(options) | settings_of(options))
    cutter = bench.method.with_effort(0).cut
    model = cutter(bench.stage, bench.original, run.files.plan(run.result.stage))
    round_as_stored(model)
    export_causal_folder(model, options.out / "refitted")


def windows(text: str, tokenizer, count: int) -> torch.Tensor:
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    return rows[torch.linspace(0, len(rows) - 1, count).long()]


@torch.no_grad()
def perplexity(model, rows: torch.Tensor) -> float:
    with FastLinear():
        return math.exp(sum(model(row[None], labels=row[None]).loss.item() for row in rows) / len(rows))


@torch.no_grad()
def piqa(model, tokenizer, questions: list[tuple[dict, int]]) -> float:
    """The answer with the higher log-probability for each character counts."""
    passages, characters = [], []
    for question, _ in questions:
        prompt = tokenizer(f"Question: {question['goal']}\nAnswer:")["input_ids"]
        for text in (question["sol1"], question["sol2"]):
            passages.append(Passage.of(prompt, tokenizer(f" {text}")["input_ids"]))
            characters.append(len(text))
    losses = torch.zeros(len(passages))
    for group in grouped(passages):
        batch = batch_of([passages[each] for each in group])
        counted = batch[LABELS] != UNCOUNTED
        with FastLinear():
            logits = model.lm_head(model.model(batch["input_ids"], use_cache=False)[0][counted])
        owners = torch.tensor(group)[counted.nonzero()[:, 0]]
        losses.index_add_(
            0, owners, functional.cross_entropy(logits, batch[LABELS][counted], reduction="none")
        )
    chosen = (losses / torch.tensor(characters)).view(-1, 2).argmin(1)
    return 100 * (chosen == torch.tensor([label for _, label in questions])).double().mean().item()


def table(options: argparse.Namespace) -> None:
    run, data, tokenizer = ours(options), options.data, transformers.AutoTokenizer.from_pretrained(MODEL)
    with (data / "banking77/test.csv").open(encoding="utf-8") as file:
        other = "\n".join(row["text"] for row in csv.DictReader(file))
    texts = {
        "WikiText-2": windows((data / "wikitext2/test.txt").read_text("utf-8"), tokenizer, 8),
        "Other text": windows(other, tokenizer, 4),
    }
    lines = (
        (data / "piqa" / name).read_text("utf-8").splitlines() for name in ("valid.jsonl", "valid-labels.lst")
    )
    questions = [(json.loads(each), int(label)) for each, label in zip(*lines, strict=True)]
    questions = random.Random(0).sample(questions, options.questions)
    minutes, start = run.training_minutes, infoprune.load(run.files.path, 0)
    folders = {"refitted": "Our cut, before training", "shortgpt": "Block influence"}
    folders["shortgpt-trained"] = "Block influence, trained as long"

    def models():
        yield "The starting model", start, None
        yield flags_of(settings_of(options)), infoprune.load(run.files.path), minutes
        for name in (each for each in folders if (options.out / each).exists()):
            opened = transformers.AutoModelForCausalLM.from_pretrained(
                options.out / name, dtype=torch.float32
            )
            yield folders[name], opened, minutes if "trained" in name else None

    for title, model, trained in models():
        row = {"Method": title, "Minutes of training": trained}
        row |= {name: perplexity(model, rows) for name, rows in texts.items()}
        record("language", row | {"PIQA": piqa(model, tokenizer, questions) if questions else None})


def quantised(options: argparse.Namespace) -> None:
    """The start and our result in llama.cpp. Perplexity is the file's, on the same WikiText-2 windows."""
    run, tokenizer = ours(options), transformers.AutoTokenizer.from_pretrained(MODEL)
    start, cut = (load_unwrapped(run.files, each, None) for each in (run.start, run.result))
    rows = windows((options.data / "wikitext2/test.txt").read_text("utf-8"), tokenizer, 8)
    clock, served = GenerationClock(start, torch.zeros(1, 1), "llama.cpp", threads=1), {}
    for title, model, kind in (
        ("q8_0 alone", start, "q8_0"),
        ("q4_k_m alone", start, "q4_k_m"),
        ("The cut, in q8_0", cut, "q8_0"),
    ):
        exact = clock.serve(model)
        served[title] = exact._replace(content=clock.backend.quantised(exact.content, kind))
    for title, each in served.items():
        file = clock.backend.open(each.content, 1)
        losses = [
            functional.cross_entropy(file.head(file.states(row[None], row[None] >= 0))[0, :-1], row[1:])
            for row in rows
        ]
        row = {"Model": title, "MB": each.content.path.stat().st_size // 10**6}
        row["WikiText-2"] = math.exp(sum(losses) / len(losses))
        if title != "q8_0 alone":
            timing = clock.time_served([served["q8_0 alone"], each], 8)
            row |= {"Speed-up": timing.speedup, "Prompt speed-up": timing.phases.prompt_speedup}
            row["Generation speed-up"] = timing.phases.generation_speedup
        record("language_files", row)


if __name__ == "__main__":
    steps = {
        "infoprune": ours,
        "shortgpt": rival,
        "untrained": untrained,
        "table": table,
        "quantised": quantised,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=steps)
    parser.add_argument("--data", type=Path, required=True, help="holds wikitext2, banking77 and piqa")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--shrink", nargs="+", default=["all"])
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--questions", type=int, default=1838, help="of PIQA")
    given = parser.parse_args()
    for step in given.steps:
        steps[step](given)
