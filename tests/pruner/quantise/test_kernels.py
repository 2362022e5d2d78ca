"""Rewrites that choose ONNX Runtime's kernel, and must leave the answers as they are."""

import itertools

import onnx
import pytest
import torch
from torch import nn

from infoprune.backends import BACKENDS
from infoprune.backends.onnxruntime.cpu import session_of
from infoprune.backends.onnxruntime.ranges import calibrate
from infoprune.backends.onnxruntime.stem import regroup
from infoprune.forward.outputs import relative_error
from infoprune.quantise import int8


def operators(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def test_blocks_of_pixels_give_the_same_sums():
    torch.manual_seed(0)
    images, described = torch.randn(2, 3, 12, 10), onnx.helper.make_tensor_value_info
    for height, width, *pads in itertools.product((1, 2, 3, 7), (3, 4), (0, 1, 3), (0, 2), (0, 1, 3), (0, 1)):
        weight, (top, left, bottom, right) = torch.randn(5, 3, height, width), pads
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("Conv", ["images", "weight"], ["sums"], strides=[2, 2], pads=pads)],
            "stem",
            [described("images", onnx.TensorProto.FLOAT, images.shape)],
            [described("sums", onnx.TensorProto.FLOAT, None)],
            [onnx.numpy_helper.from_array(weight.numpy(), "weight")],
        )
        regroup(graph, graph.node[0], images.shape)
        opsets = [onnx.helper.make_opsetid("", 20)]
        content = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
        assert operators(content) == ["SpaceToDepth", "Conv"]
        expected = torch.conv2d(nn.functional.pad(images, (left, right, top, bottom)), weight, stride=2)
        torch.testing.assert_close(
            BACKENDS["onnx"]().open(content, 1)(images), expected, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("side", "options", "is_regrouped"),
    [(16, {}, True), (15, {}, False), (16, {"dilation": 2}, False), (16, {"groups": 3}, False)],
)
def test_the_int8_file_answers_as_it_would_without(side, options, is_regrouped, monkeypatch):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 12, 7, 2, 3, **options), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, images = nn.Sequential(*layers, nn.Linear(12, 4)).eval(), torch.randn(8, 3, side, side)
    quantiser = int8.OnnxQuantiser(BACKENDS["onnx"]().export(model, images, {}))
    ranges = calibrate(quantiser, [images], lambda each: each[None])
    content = quantiser.quantised(ranges)
    assert ("SpaceToDepth" in operators(content)) == is_regrouped and int8.OnnxQuantiser.integer_layers(
        content
    ) == 1
    monkeypatch.setattr(int8, "regroup", lambda *_: None)
    answers = (BACKENDS["onnx"]().open(each, 1)(images) for each in (content, quantiser.quantised(ranges)))
    assert relative_error(*answers) < 1e-6


class NormedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.branch, self.norm = nn.Linear(32, 32), nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, tokens):
        stream = self.first(tokens).tanh()
        return self.norm(stream + self.branch(stream).tanh()).mean(1)


def test_a_residual_sum_stays_apart_from_its_norm(tmp_path, monkeypatch):
    torch.manual_seed(0)
    tokens, path = torch.randn(2, 5, 32), tmp_path / "fused.onnx"
    quantiser = int8.OnnxQuantiser(BACKENDS["onnx"]().export(NormedBlock().eval(), tokens, {}))
    content = quantiser.quantised({})
    session_of(content, 1, optimized_model_filepath=str(path))
    assert {"Sum", "LayerNormalization"} <= set(operators(path.read_bytes()))
    monkeypatch.setattr(int8, "_keep_sums_from_norms", lambda *_: None)
    answers = (BACKENDS["onnx"]().open(each, 1)(tokens) for each in (content, quantiser.quantised({})))
    assert relative_error(*answers) < 1e-5
