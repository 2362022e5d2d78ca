"""What ONNX files hold, and where they run."""

from collections import Counter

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


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="it is there")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_cpu_never_stands_in_for_a_gpu(trained, tmp_path, refused, monkeypatch):
    assert "onnxruntime-gpu" in refused("run", *flags(out=tmp_path / "run", runtime="onnx-cuda", **trained))
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(RunError, match="could not start on the GPU"):
        BACKENDS["onnx-cuda"]().open(ONNX.export(nn.Linear(2, 2), torch.ones(1, 2), {}), 1)
