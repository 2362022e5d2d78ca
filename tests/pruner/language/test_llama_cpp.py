"""GGUF files in the real llama.cpp, against PyTorch."""

import os
import signal
import subprocess
import tempfile

import numpy as np
import pytest
import torch
from writers import RARE, example, needs_llama_cpp, sentences, writer

from infoprune.backends import BACKENDS
from infoprune.backends.llamacpp.programs import Scratch
from infoprune.errors import RunError
from infoprune.language.running import InTorch
from infoprune.language.vocabulary import by_need, tokenizer_of
from infoprune.moves import CAUSAL_MOVES
from infoprune.stages.language.exporting import checked_gguf

pytestmark = needs_llama_cpp
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 1e4}
CASES = {
    "llama": ("llama", {}),
    "llama 2": ("llama", {"pieces": True, "tie_word_embeddings": False}),
    "llama 3": ("llama", {"rope_scaling": LLAMA_3, "stored": torch.float16}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
}


def cut(model, sublayers):
    width = CAUSAL_MOVES["width"](model, example())
    model = width.apply({"neurons": width.change("neurons", 96), "heads": width.change("heads", 1)})
    model = CAUSAL_MOVES["depth"](model, example()).apply(["model.layers.1"])
    if sublayers:
        model = CAUSAL_MOVES["sublayers"](model, example()).apply(
            ["model.layers.2.mlp", "model.layers.3.self_attn"]
        )
    vocabulary, whole = CAUSAL_MOVES["vocabulary"](model, example()), tokenizer_of(model)
    vocabulary.order, needed = by_need(whole, whole(" ".join(sentences(50)))["input_ids"])
    return vocabulary.apply({"tokens": vocabulary.change("tokens", needed)})


@pytest.mark.parametrize(
    ("case", "sublayers"), [*((each, False) for each in CASES), ("llama", True), ("qwen2", True)]
)
def test_the_file_has_pytorchs_tokens_and_logits(tmp_path, case, sublayers):
    model, backend = (
        cut(writer(tmp_path, CASES[case][0], **CASES[case][1]), sublayers),
        BACKENDS["llama.cpp"](),
    )
    file, error = checked_gguf(model, backend)
    assert error < 0.03
    served, text = backend.open(file, 1), f"{' '.join(sentences(3))} {RARE[0]} 1234 ü"
    ids = tokenizer_of(model)(text)["input_ids"]
    assert served.tokens(text) == ids
    assert served.generate(ids, 3, [2]) == InTorch(model).generate(ids, 3, [2])
    rows = torch.tensor([ids])
    with torch.no_grad():
        torch.testing.assert_close(
            served.head(served.states(rows, rows >= 0)), model(rows).logits, atol=0.03, rtol=0
        )


def test_scratch_files_that_a_kill_has_left_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (own := Scratch("own.gguf")).path.touch()
    if not (child := os.fork()):
        (_ := Scratch("lost.gguf")).path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(list(tmp_path.glob("*/*.gguf"))) == 2
    Scratch("next.gguf")
    assert list(tmp_path.glob("*/*.gguf")) == [own.path]


def tools_perplexity(file, text, folder):
    """From the log-probabilities that the tool saves, since it may exit before its log is written out."""
    (folder / "text").write_text(text)
    words = ["llama-perplexity", "-m", file, "-f", folder / "text", "--save-all-logits", folder / "saved"]
    subprocess.run([*words, "-c", "64", "-b", "64", "--chunks", "20", "-t", "1"], check=True)
    with (folder / "saved").open("rb") as saved:
        length, vocabulary, chunks = np.fromfile(saved, np.int32, 3, offset=8)
        ids = np.fromfile(saved, np.int32, chunks * length).reshape(chunks, length)[:, length // 2 + 1 :]
        rows = np.fromfile(
            saved, [("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)]
        )
    return float(np.exp(-np.mean(rows["least"] + rows["step"] * rows["steps"][range(ids.size), ids.ravel()])))


def test_a_quantised_files_perplexity_is_that_of_llama_cpps_own_tool(tmp_path):
    model, backend = writer(tmp_path, hidden_size=256, intermediate_size=256), BACKENDS["llama.cpp"]()
    file, text = backend.quantised(backend.export(model, None, {}), "q4_k_m"), " ".join(sentences(400))
    wanted = tools_perplexity(file, text, tmp_path)
    rows = torch.tensor(tokenizer_of(model)(text)["input_ids"][:1280]).view(20, 64)

    def perplexity(generator):  # That tool counts the second half of each chunk.
        logits = generator.head(generator.states(rows, rows >= 0))[:, 32:-1]
        return float(torch.nn.functional.cross_entropy(logits.mT, rows[:, 33:]).exp())

    assert abs(perplexity(backend.open(file, 1)) - wanted) < min(
        0.003 * wanted, abs(perplexity(InTorch(model)) - wanted) / 3
    )


@pytest.mark.parametrize(
    ("family", "words"), [("gpt2", "cannot describe the gpt2 layout"), ("qwen2", "is off by")]
)
def test_what_llama_cpp_would_get_wrong_is_not_kept(tmp_path, family, words):
    with pytest.raises(RunError, match=words):
        checked_gguf(writer(tmp_path, family), BACKENDS["llama.cpp"]())
