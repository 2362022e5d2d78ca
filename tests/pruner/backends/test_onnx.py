"""What ONNX files hold, and where they run."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from encoders import batch, encoder
from harness import flags
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from infoprune.backends import BACKENDS
from infoprune.errors import RunError
from infoprune.forward.padding import Padded
from infoprune.structure.layers import Layer

ONNX = BACKENDS["onnx"]()


def operators(content):
    return Counter(node.op_type for node in onnx.load_from_string(content).graph.node)


def test_attention_on_texts_is_lean_and_honours_the_mask():
    model, texts = encoder(), Padded(batch())
    content = ONNX.export(model, Padded(batch(2)), {})
    torch.testing.assert_close(ONNX.open(content, 1)(texts), model(**texts).logits, atol=1e-5, rtol=0)
    assert operators(content)["Transpose"] == 4 * operators(content)["Softmax"] == 12
    assert "IsNaN" not in operators(content)


class Attending(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return scaled_dot_product_attention(x, x.flip(2), x.square(), **self.options).flatten(1)


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.ones(5, 5).tril(1).bool()}],
    ids=["plain", "scaled", "causal", "masked"],
)
def test_other_attention_computes_the_same(options):
    model, x = Attending(options), torch.randn(3, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ONNX.open(ONNX.export(model, x, {}), 1)(x), model(x), atol=1e-5, rtol=0)


class WithSubgraphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            x = self.first(x).sin()
        return self.last(torch.cond(x.sum() > 0, torch.cos, torch.tanh, (x,)))


@pytest.mark.parametrize("form", ["onnx", "pt2"])
def test_a_file_holds_no_path_of_this_machine(form):
    backend, model, x = BACKENDS[form](), WithSubgraphs().eval(), torch.ones(2, 4)
    files = [backend.export(model, x, {})]
    if backend.quantises:
        files.append(backend.quantiser(files[0]).quantised({}))
    for content in files:
        torch.testing.assert_close(backend.open(content, 1)(x), model(x), atol=0.02, rtol=0)
        for trace in (Path(__file__).parent, Path(torch.__file__).parent, '.py"', ".py:"):
            assert content.count(str(trace).encode()) == 0, trace


@pytest.mark.parametrize(("given", "seen"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_importing_infoprune_turns_telemetry_off_unless_the_user_chose(given, seen):
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = (
        "import infoprune, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=others | given, text=True)
    assert printed.split() == [seen, "False"]


@pytest.mark.parametrize("value", ["0", "1"])
def test_a_runtime_that_was_imported_first_is_told_through_its_api(value, monkeypatch):
    told = []
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", value)  # The runtime has read it already.
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: told.append(True))
    ONNX.time_layers([Layer(4, 4, (1,))], 1, 1, torch.device("cpu"), False)
    assert bool(told) == (value == "1")


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="it is there")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_cpu_never_stands_in_for_a_gpu(trained, tmp_path, refused, monkeypatch):
    assert "onnxruntime-gpu" in refused("run", *flags(out=tmp_path / "run", runtime="onnx-cuda", **trained))
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(RunError, match="could not start on the GPU"):
        BACKENDS["onnx-cuda"]().open(ONNX.export(nn.Linear(2, 2), torch.ones(1, 2), {}), 1)
