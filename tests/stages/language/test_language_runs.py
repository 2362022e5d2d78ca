"""Whole runs on causal models, through the command line."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import differences, finish, flags, start, summary, torchrun, wait
from torch.nn import functional
from writers import RARE, needs_llama_cpp, questions, save_writer, sentences, write_lines, writer

import infoprune
from infoprune.language.head import Head
from infoprune.language.notes import notes_of
from infoprune.runs.records import Generation, Signature
from infoprune.sources import Request, build
from infoprune.stages import run, session
from infoprune.stages.language.comparison import Comparison
from infoprune.stages.setup.reach import can_export
from infoprune.stages.tasks.generate import Generate

QUICK = {"rounds": 2, "round_size": 40, "epochs": 1, "max_length": 48, "device": "cpu", "precision": "fp32"}
HARMED = "import victim; from infoprune.stages.cli import main; raise SystemExit(main({}))"


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder
    ), transformers.AutoTokenizer.from_pretrained(folder)


def asked(model, tokenizer, text, count):
    chat = [{"role": "user", "content": text}]
    ids = torch.tensor(
        [
            tokenizer(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))[
                "input_ids"
            ]
        ]
    )
    written = model.generate(ids, max_new_tokens=count, repetition_penalty=1.0)[0, ids.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


@pytest.fixture(scope="module")
def pruned(tmp_path_factory, hub, texts, private_cache):
    out = tmp_path_factory.mktemp("runs") / "pruned"
    return run(hub, texts, out=out, shrink="all", cut_params=0.3, stages=2, **QUICK)


def test_the_verdict_gives_perplexity_in_percent_and_general_text(pruned, cli):
    first, *_, last = (found := summary(pruned))["stages"]
    assert last["params"] <= 0.7 * first["params"] and first["val_divergence"] == 0 < last["val_divergence"]
    facts = found["verdict"]["facts"]
    assert f"{100 * (last['test_perplexity'] / first['test_perplexity'] - 1):+.2f}%" in facts["Perplexity"]
    rise = last["test_general_rise"]
    assert f"{rise:+.2f}%" in facts["General text"] and "new ones" in facts["Speed"]
    assert rise > 2 and found["verdict"]["accuracy"] == "fails"
    parts = last["phases"]["prompt_speedup"], last["phases"]["generation_speedup"]
    assert min(parts) <= last["speedup"] <= max(parts)
    assert "--format hf" in found["verdict"]["next_command"]
    assert "General text" in (pruned / "report.html").read_text() and cli("inspect", pruned).code == 0
    losses, costs = np.load(pruned / "stage_01/losses.npy"), np.load(pruned / "stage_01/costs.npz")
    prices = json.loads((pruned / "stage_01/prices.json").read_text())
    assert sorted(infoprune.choose_cut(losses, costs)) == [
        n for n, each in enumerate(prices) if each["chosen"]
    ]


def test_the_export_is_the_model_that_was_measured(pruned, cli, tmp_path):
    assert cli("export", pruned, "--format", "hf", "--to", tmp_path / "model").code == 0
    model, tokenizer = opened(tmp_path / "model")
    (tmp_path / "new.txt").write_text(text := " ".join(sentences(30, 9)))
    ids, total, count = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id], 0, 0
    for window in (each[None] for each in torch.tensor(ids).split(48) if len(each) > 1):
        total += model(window, labels=window).loss.item() * (window.shape[1] - 1)
        count += window.shape[1] - 1
    measured = json.loads(cli("evaluate", pruned, "--data", tmp_path / "new.txt", "--json").out)
    assert measured["perplexity"] == pytest.approx(math.exp(total / count), rel=1e-4)
    again = json.loads(cli("evaluate", pruned, "--json").out)
    assert again["perplexity"] == pytest.approx(summary(pruned)["stages"][-1]["test_perplexity"], rel=1e-6)
    assert again["general rise"] == pytest.approx(
        summary(pruned)["stages"][-1]["test_general_rise"], rel=1e-6
    )
    (row,) = json.loads(cli("predict", pruned, "The sky is", "--new-tokens", 6, "--json").out)
    assert row == {"input": "The sky is", "output": asked(model, tokenizer, "The sky is", 6)}
    assert asked(infoprune.load(pruned), tokenizer, "The sky is", 6) == row["output"]


def test_one_passage_proves_nothing(pruned, refused, tmp_path):
    (tmp_path / "short.txt").write_text(sentences(1, 5)[0])
    assert "a single passage" in refused("evaluate", pruned, "--data", tmp_path / "short.txt")


@pytest.mark.sweep
def test_a_finished_run_goes_further_without_its_hub(tmp_path, texts, cli):
    hub = save_writer(tmp_path / "hub", "gpt2", stored=torch.bfloat16)
    settings = flags(model=hub, data=texts, out=tmp_path / "run", **QUICK | {"epochs": 0})
    assert "layer" in cli("plan", *settings, "--remove", 1).out and "h.3" in cli("units", "--model", hub).out
    assert cli("resume", tmp_path / "run").code == 0
    weights = (tmp_path / "hub/model.safetensors").stat().st_size
    assert (tmp_path / "run/stage_00/model.safetensors").stat().st_size == pytest.approx(weights, rel=0.01)
    shutil.rmtree(tmp_path / "hub")
    result = cli("resume", tmp_path / "run", "--max-drop", 50, "--shrink", "all", "--stages", 1)
    assert result.code == 0 and len(summary(tmp_path / "run")["stages"]) > 2, result.err
    assert cli("export", tmp_path / "run", "--format", "hf", "--to", tmp_path / "model").code == 0
    assert opened(tmp_path / "model")[0].dtype == torch.bfloat16


def test_a_narrow_job_is_judged_by_exact_match(tmp_path, hub, cli, refused):
    data = write_lines(tmp_path / "train.jsonl", [{"prompt": p, "answer": a} for p, a in questions(400)])
    test = write_lines(tmp_path / "test.jsonl", [{"prompt": p, "answer": a} for p, a in questions(30, 1)])
    settings = flags(model=hub, data=data, test=test, out=tmp_path / "run", **QUICK | {"max_length": None})
    assert "--train-epochs 2" in refused("run", *settings)
    more = "--train-epochs 5 --train-lr 0.003 --batch-size 16 --shrink vocabulary depth --cut-macs 0.42"
    result = cli("run", *settings, *more.split())
    assert result.code == 0 and "answers alone" in result.out, result.err
    first, last = summary(tmp_path / "run")["stages"]
    assert first["val_exact_match"] > 80 and "val_general_rise" not in last
    assert cli("export", tmp_path / "run", "--format", "hf", "--to", tmp_path / "model").code == 0
    model, tokenizer = opened(tmp_path / "model")
    assert len(tokenizer) == model.config.vocab_size < 512
    right = [asked(model, tokenizer, prompt, 6) == answer for prompt, answer in questions(30, 1)]
    assert last["test_exact_match"] == pytest.approx(100 * np.mean(right))
    rare = write_lines(tmp_path / "rare.jsonl", [{"prompt": f"{n} sky", "answer": n} for n in RARE])
    measured, total, count = json.loads(cli("evaluate", tmp_path / "run", "--data", rare, "--json").out), 0, 0
    for word in RARE:
        prompt, answer = (
            tokenizer(each)["input_ids"]
            for each in (f"<|start|>user\n{word} sky<|end|>\n<|start|>assistant\n", f"{word}<|end|>")
        )
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(opened(hub[3:])[1](f"{word}<|end|>")["input_ids"])
    assert math.log(measured["perplexity"]) == pytest.approx(min(50, total / count), rel=1e-3)


def test_weights_finer_than_the_config_says_stay_as_they_are(tmp_path):
    save_writer(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert notes_of(build(f"hf:{tmp_path}", Request(pretrained=True)).model).stored_type == torch.float32


def test_prompts_get_their_answers_from_the_model_and_stay_out_of_the_folder(tmp_path, hub):
    data = write_lines(tmp_path / "data.jsonl", [{"prompt": f"Secret {n}"} for n in sentences(40)])
    folder = run(hub, data, out=tmp_path / "run", remove=1, **QUICK | {"epochs": 0, "max_length": 64})
    first, last = summary(folder)["stages"]
    assert last["val_perplexity"] > first["val_perplexity"] and last["val_general_rise"]
    assert not any(b"Secret" in each.read_bytes() for each in folder.rglob("*") if each.is_file())


@needs_llama_cpp
def test_deploying_in_llama_cpp(tmp_path, hub, texts, cli, monkeypatch):
    monkeypatch.setattr(session, "can_export", can_export)
    settings = flags(model=hub, data=texts, out=tmp_path / "run", **QUICK | {"epochs": 0})
    result = cli("run", *settings, *flags(preset="deploy", runtime="llama.cpp", max_drop=60, stages=1))
    assert result.code == 0 and "q8_0" in result.out, result.err
    first, alone, last = summary(tmp_path / "run")["stages"]
    assert alone["params"] == first["params"] > last["params"] and last["phases"]["generation_speedup"] > 0
    assert (
        0 < alone["val_divergence"] < 0.01 and last["val_perplexity"] != last["int8"]["float_val_perplexity"]
    )
    assert cli("export", tmp_path / "run", "--stage", 2, "--to", tmp_path / "small.gguf").code == 0
    assert (tmp_path / "small.gguf").read_bytes() == (tmp_path / "run/stage_02/model.gguf").read_bytes()
    assert cli("export", tmp_path / "run", "--stage", 0, "--to", tmp_path / "whole.gguf").code == 0
    measured = json.loads(cli("evaluate", tmp_path / "run", "--stage", 2, "--json").out)
    assert measured["perplexity"] == pytest.approx(last["test_perplexity"], rel=1e-6)
    answers = [cli("predict", tmp_path / "run", "A sky", "--new-tokens", 2, "--stage", n).out for n in (0, 1)]
    assert answers[0] == answers[1] and cli("time", tmp_path / "run").code == 0


@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_the_loss_in_parts_has_the_gradient_of_the_whole(tmp_path, family):
    model = writer(tmp_path, family, vocab_size=70_000)
    taken = Signature((), True, generation=Generation())
    states, wanted, labels = torch.randn(150, 64, requires_grad=True), torch.randn(150, 64), torch.arange(150)
    own = Generate([], taken, None, Comparison(model)).mixed_loss(states, labels, 0.5, wanted)
    logs, theirs = (Head.of(model)(each).log_softmax(1) for each in (states, wanted))
    plain = functional.kl_div(
        logs, theirs, reduction="batchmean", log_target=True
    ) + 0.5 * functional.nll_loss(logs, labels)
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each, states)) for each in (own, plain)), rtol=1e-4, atol=1e-6
    )


def test_a_kill_changes_no_bit(tmp_path, pruned, hub, texts):
    settings = flags(
        model=hub, data=texts, out=tmp_path / "run", shrink="all", cut_params=0.3, stages=2, **QUICK
    )
    for point in ("1:refitting 2", "2:training 5"):
        code = HARMED.format(["run", *settings, "--checkpoint-steps", "2"])
        assert wait(start([code], ["forks:script"], HARM=f"SIGKILL {point} 0"))[0] == -9
    assert "resuming at step" in finish(["resume", tmp_path / "run"])
    assert differences(tmp_path / "run", pruned) == []


def test_sharded_workers_price_alike_and_train_the_same_model(tmp_path, pruned, hub, texts):
    settings = flags(
        model=hub, data=texts, out=tmp_path / "run", shrink="all", cut_params=0.3, stages=2, **QUICK
    )
    finish(["run", *settings, "--parallel", "fsdp"], torchrun("--standalone", "--nproc-per-node", 2))
    own, wanted = (np.load(each / "stage_01/losses.npy") for each in (tmp_path / "run", pruned))
    assert np.array_equal(own, wanted)
    own, wanted = (summary(each)["stages"][1]["val_divergence"] for each in (tmp_path / "run", pruned))
    assert own == pytest.approx(wanted, rel=0.05)


def test_sharded_workers_learn_a_narrow_jobs_states_as_one_does(tmp_path, hub):
    data = write_lines(tmp_path / "train.jsonl", [{"prompt": p, "answer": a} for p, a in questions(200)])
    settings = QUICK | {"model": hub, "data": data, "train_epochs": 1, "batch_size": 16, "remove": 1}
    run(out=tmp_path / "one", **settings)
    sharded = flags(out=tmp_path / "two", parallel="fsdp", **settings)
    finish(["run", *sharded], torchrun("--standalone", "--nproc-per-node", 2))
    own, wanted = (summary(tmp_path / each)["stages"][1]["val_divergence"] for each in ("two", "one"))
    assert own == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--preset deploy", "--runtime llama.cpp"),
        ("--shrink rank", "Its moves are width, depth, sublayers, vocabulary"),
        ("--task classify", "Its task is generate"),
        ("--latency-batch 4", "one request at a time"),
        ("--max-length 999", "over the model's 256 tokens"),
        ("--runtime llama.cpp", "conda install -c conda-forge llama.cpp"),
    ],
)
def test_refusals_come_before_any_work(tmp_path, hub, texts, refused, monkeypatch, words, message):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert message in refused(
        "run", "--model", hub, "--data", texts, "--out", tmp_path / "run", *words.split()
    )
    assert not (tmp_path / "run").exists()


def test_a_model_that_will_not_fit_is_refused_from_its_config(tmp_path, texts, refused):
    transformers.LlamaConfig(
        hidden_size=32768, intermediate_size=131072, num_hidden_layers=64
    ).save_pretrained(tmp_path)
    assert "GB, and this machine has" in refused(
        "run", "--model", f"hf:{tmp_path}", "--data", texts, "--device", "cpu"
    )


def test_the_memory_of_training_counts_its_activations(tmp_path, texts, refused, monkeypatch):
    """SmolLM2-135M's shapes. Its weights, gradients and averages take 3 GB, but a run peaked at 5.7."""
    shapes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    transformers.LlamaConfig(**shapes | heads).save_pretrained(tmp_path)
    monkeypatch.setattr("infoprune.stages.language.memory._host_bytes", lambda: 5e9)
    words = ["run", "--model", f"hf:{tmp_path}", "--data", texts, "--device", "cpu"]
    assert "needs about 6 GB" in refused(*words)
    assert "GB" not in refused(*words, "--accumulate", 4)  # It goes on to look for the weights.


def test_other_models_are_refused_what_is_for_language_models(digits, refused):
    assert "causal language models" in refused("run", "--data", digits, "--quantize", "q8_0")
    assert "not for this kind of model" in refused("run", "--data", digits, "--shrink", "vocabulary")
    assert "needs a causal model" in refused("run", "--data", digits, "--task", "generate")
