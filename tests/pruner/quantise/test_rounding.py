import numpy as np
import onnx
import pytest
import torch
from torch import nn

from infoprune.backends import BACKENDS
from infoprune.backends.onnxruntime.int8 import OnnxQuantiser
from infoprune.quantise.rounding import balanced


@pytest.mark.parametrize("shape", [(8, 16, 3, 3), (8, 1, 5, 5), (8, 64, 1, 1), (4, 3, 7)])
def test_errors_cancel_over_each_kernel_and_channel(shape):
    weight = np.random.default_rng(0).standard_normal(shape, np.float32)
    exact, rounded = (each.reshape(*shape[:2], -1) for each in (weight, balanced(weight)))
    steps = np.abs(exact).max((1, 2), keepdims=True) / 64
    errors = (rounded - exact) / steps
    np.testing.assert_allclose(rounded / steps, (rounded / steps).round(), atol=1e-4)
    assert abs(errors).max() < 1 and abs(errors.sum(2)).max() < 1 and abs(errors.sum((1, 2))).max() <= 0.501
    assert not balanced(np.zeros(shape, np.float32)).any()


def test_the_file_holds_those_very_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2)).eval()
    images = torch.randn(4, 3, 4, 4)
    quantiser = OnnxQuantiser(BACKENDS["onnx"]().export(model, images, {}))
    file = onnx.load_from_string(
        quantiser.quantised(quantiser.calibrate([images], lambda each: each[None])[0])
    )
    (stored,) = (onnx.numpy_helper.to_array(each) for each in file.graph.initializer if len(each.dims) == 4)
    expected = balanced(model[0].weight.detach().numpy())
    assert np.array_equal(stored, (64 * expected / abs(expected).max((1, 2, 3), keepdims=True)).round())
