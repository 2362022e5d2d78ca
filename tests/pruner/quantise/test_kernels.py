"""What int8 files compute, and the rewrites that choose ONNX Runtime's kernels."""

import itertools
import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from encoders import WORDS, batch, encoder
from torch import nn

from infoprune.backends import BACKENDS
from infoprune.backends.onnxruntime.session import session_of
from infoprune.backends.onnxruntime.stem import regrouped
from infoprune.errors import RunError
from infoprune.forward.inputs import chunks
from infoprune.forward.outputs import output_for, relative_error, select_output
from infoprune.forward.padding import Padded
from infoprune.quantise.fake import FakeQuantize
from infoprune.runs.records import EVERY_OUTPUT
from infoprune.structure.graph import record_graph
from infoprune.structure.layers import Layer

ONNX = BACKENDS["onnx"]()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def in_int8(model, inputs, metadata=None):
    quantiser = ONNX.quantiser(ONNX.export(model.eval(), inputs, metadata or {}))
    return quantiser, quantiser.quantised(quantiser.calibrate([inputs], lambda each: each[None])[0])


def operators(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def test_a_text_gets_the_same_answer_in_any_batch_and_with_any_padding(tmp_path):
    model, texts = encoder(), Padded(batch(12, padding="max_length"))
    model.bert.embeddings.word_embeddings.weight[1, 0] = 10  # The padding is an outlier.
    model.bert.embeddings.LayerNorm.weight[0] = 8
    _, content = in_int8(model, texts)
    answer = ONNX.open(content, 1)
    alone = torch.cat([answer(each) for each in chunks(texts, 1)])
    assert relative_error(answer(texts), alone) < 1e-5 < relative_error(alone, model(**texts).logits) < 0.1
    session_of(content, 1, optimized_model_filepath=str(tmp_path / "fused.onnx"))
    fused = operators((tmp_path / "fused.onnx").read_bytes())
    assert "LayerNormalization" in fused and "SkipLayerNormalization" not in fused


def test_products_match_integer_arithmetic_for_rows_of_any_size():
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 48, bias=False))
    nn.init.eye_(model[1].weight)
    model[0].weight[0] = 1  # With the row of ones below, the largest sums that there can be.
    rows = torch.randn(2, 4, 64) * torch.tensor([1e-3, 1, 1e3, 0])[:, None]
    rows[0, 1] = 1
    quantiser, content = in_int8(model, rows)
    steps = [
        each.abs().amax(-1, keepdim=True) / levels for each, levels in ((rows, 127), (model[0].weight, 64))
    ]
    sums = (rows / steps[0]).nan_to_num().round().long() @ (model[0].weight / steps[1]).round().long().T
    expected = sums * steps[0] * steps[1].T + model[0].bias
    torch.testing.assert_close(ONNX.open(content, 1)(rows), expected, atol=1e-5, rtol=1e-4)
    with FakeQuantize(model, record_graph(model, rows), quantiser.layer_ranges({}, ())):
        torch.testing.assert_close(model(rows), expected, atol=1e-3, rtol=1e-4)


class TextConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.conv, self.head = nn.Embedding(len(WORDS), 8), nn.Conv1d(8, 8, 1), nn.Linear(8, 2)
        self.words.weight[1] = 1000  # The padding.

    def forward(self, input_ids, attention_mask):
        return self.head((self.conv(self.words(input_ids).mT) * attention_mask[:, None]).sum(2))


def test_padding_does_not_widen_a_fixed_range():
    model, texts = TextConvolution(), Padded(batch(12, "distilbert"))
    assert 1e-4 < relative_error(ONNX.open(in_int8(model, texts)[1], 1)(texts), model(**texts)) < 0.05


def test_shared_weights_are_stored_once_and_spared_together():
    sizes = {"hidden_size": 128, "intermediate_size": 512, "embedding_size": 8, "num_attention_heads": 2}
    config = transformers.AlbertConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, max_position_embeddings=26, **sizes
    )
    model, texts = transformers.AlbertForSequenceClassification(config), Padded(batch())
    quantiser, content = in_int8(model, texts)
    linear = [path for path, each in model.named_modules() if isinstance(each, nn.Linear)]
    assert list(quantiser.layers.values()) == linear[:-1] and quantiser.integer_layers(content) == 8
    assert len(content) < 0.4 * sum(each.nbytes for each in model.parameters())
    assert relative_error(ONNX.open(content, 1)(texts), output_for(model, texts)) < 0.1
    spared = quantiser.quantised(
        {}, [name for name, path in quantiser.layers.items() if path.endswith("ffn")]
    )
    assert [operators(each).count("MatMulIntegerToFloat") for each in (content, spared)] == [14, 12]


class Heads(nn.Module):
    """One convolution runs twice, and has a channel with a bias but next to no weights."""

    def __init__(self):
        super().__init__()
        self.stem, self.twice, self.last = (nn.Conv2d(width, 8, 3, padding=1) for width in (3, 8, 8))
        self.boxes, self.hidden, self.classes = nn.Conv2d(8, 4, 1), nn.Linear(8, 8), nn.Linear(8, 3)
        self.twice.weight[0], self.twice.bias[0] = 1e-12, 0.5

    def forward(self, images):
        maps = self.last(self.twice(self.twice(self.stem(images).relu()).relu()).relu()).relu()
        logits = self.classes(self.hidden(maps.mean((2, 3))).relu())
        return {"boxes": 1000 * self.boxes(maps), "relu": logits.relu(), "logits": logits, "same": logits}


def test_every_output_keeps_its_name_and_a_head_in_float():
    model, images = Heads(), torch.randn(16, 3, 8, 8)
    select_output(model, EVERY_OUTPUT)
    quantiser, content = in_int8(model, images, {"classes": '["a", "b", "c"]'})
    assert list(quantiser.layers.values()) == ["stem", "twice", "last", "hidden"]
    assert quantiser.integer_layers(content) == 4
    answer = ONNX.open(content, 1)
    together, alone, expected = answer(images), answer(images[:1]), model(images)
    assert list(together) == list(expected)
    for name, each in together.items():
        assert relative_error(each, expected[name]) < 0.03 and relative_error(each[:1], alone[name]) < 1e-5
    onnx.checker.check_model(content)
    stored = session_of(content, 1).get_modelmeta().custom_metadata_map
    assert {key: json.loads(value) for key, value in stored.items()} == {"classes": ["a", "b", "c"]}


def test_blocks_of_pixels_give_the_same_sums():
    images = torch.randn(2, 3, 12, 10)
    blocks = images.reshape(2, 3, 6, 2, 5, 2).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)  # ONNX's SpaceToDepth.

    def convolved(images, weight, pads, stride):
        top, left, bottom, right = pads
        return torch.conv2d(nn.functional.pad(images, (left, right, top, bottom)), weight, stride=stride)

    for height, width, *pads in itertools.product((1, 2, 3, 7), (3, 4), (0, 1, 3), (0, 2), (0, 1, 3), (0, 1)):
        weight = torch.randn(5, 3, height, width)
        other, options = regrouped(weight.numpy(), {"pads": pads})
        assert min(options["pads"]) >= 0
        sums = convolved(blocks, torch.from_numpy(other), options["pads"], 1)
        torch.testing.assert_close(sums, convolved(images, weight, pads, 2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("side", "options", "is_regrouped"),
    [(16, {}, True), (15, {}, False), (16, {"dilation": 2}, False), (16, {"groups": 3}, False)],
)
def test_the_int8_file_answers_as_it_would_without(side, options, is_regrouped, monkeypatch):
    layers = nn.Conv2d(3, 12, 7, 2, 3, **options), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, images = nn.Sequential(*layers, nn.Linear(12, 4)), torch.randn(8, 3, side, side)
    quantiser, content = in_int8(model, images)
    assert ("SpaceToDepth" in operators(content)) == is_regrouped and quantiser.integer_layers(content) == 1
    monkeypatch.setattr("infoprune.backends.onnxruntime.int8.can_regroup", lambda *_: False)
    plain = quantiser.quantised(quantiser.calibrate([images], lambda each: each[None])[0])
    assert relative_error(*(ONNX.open(each, 1)(images) for each in (content, plain))) < 1e-6


@pytest.mark.parametrize("int8", [False, True])
def test_each_layer_of_a_cost_table_gets_a_time(int8):
    layers = [Layer(64, 64, (16,)), Layer(3, 16, (8, 8), (3, 3), (2, 2)), Layer(8, 8, (9,), (3,), (1,), 8)]
    times = ONNX.time_layers([*layers, layers[0]], 2, 1, torch.device("cpu"), int8)
    assert len(times) == 4 and np.all(np.array(times) > 0)


def test_a_range_that_calibration_lacks_is_not_made_up():
    images = torch.rand(2, 16, 8, 8)
    quantiser, _ = in_int8(nn.Sequential(nn.Conv2d(16, 16, 3), nn.Hardswish(), nn.Conv2d(16, 16, 3)), images)
    ranges = dict(quantiser.calibrate([images], lambda each: each[None])[0])
    del ranges[next(iter(ranges))]
    with pytest.raises(RunError, match="int8"):
        quantiser.quantised(ranges)
