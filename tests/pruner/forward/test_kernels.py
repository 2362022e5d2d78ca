import pytest
import torch
from torch import nn
from torch.nn import functional

from infoprune.forward.kernels import (
    FastLinear,
    FloatAttention,
    attention_for_training,
    convolutions_for_training,
    products,
)


def kernels_of(work):
    with torch.profiler.profile() as profile:
        result = work()
    return result, " ".join(each.key for each in profile.key_averages())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(5, 256), (2, 7, 256), (2, 3, 4, 256)])
def test_a_large_linear_layer_gives_the_same_in_onednn(shape, bias):
    layer, values = nn.Linear(256, 300, bias), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    layer.weight.data = layer.weight.data.T.contiguous().T
    with torch.no_grad(), FastLinear():
        found, kernels = kernels_of(lambda: layer(values))
    assert "mkldnn_linear" in kernels
    torch.testing.assert_close(found, layer.double()(values.double()).float())


@pytest.mark.parametrize("side", [8, 256])
@torch.no_grad()
def test_products_of_stacks(side):
    lefts, rights = torch.randn(2, side, 300), torch.randn(2, 400, 300).mT
    torch.testing.assert_close(products(lefts, rights), lefts @ rights, atol=1e-3, rtol=0)


def test_gradients_and_other_types_keep_their_kernels():
    layer, values = nn.Linear(256, 300), torch.randn(4, 256)
    with FastLinear():
        assert layer(values).grad_fn.name() == "AddmmBackward0"
        with torch.no_grad():
            assert layer(values[:0]).shape == (0, 300)
            assert layer.double()(values.double()).dtype == torch.float64


@pytest.mark.parametrize(
    ("tokens", "autocast", "is_fused"),
    [(8, torch.bfloat16, False), (400, torch.bfloat16, True), (8, None, True)],
)
def test_attention_is_plain_for_short_texts_in_bf16(tokens, autocast, is_fused):
    inputs, heads = {"attention_mask": torch.ones(1, tokens)}, [torch.randn(1, 2, tokens, 8)] * 3
    with attention_for_training(inputs, torch.device("cpu"), autocast):
        _, kernels = kernels_of(lambda: functional.scaled_dot_product_attention(*heads))
    assert ("flash" in kernels) == is_fused


@pytest.mark.parametrize(
    ("kernel", "stride", "groups", "in_float"),
    [(3, 2, 8, True), (5, 1, 8, True), (3, 1, 8, False), (5, 2, 2, False)],
)
def test_depthwise_layers_with_slow_bf16_gradients_train_in_float(kernel, stride, groups, in_float):
    layer, values = nn.Conv2d(8, 8, kernel, stride, groups=groups), torch.randn(2, 8, 9, 9).bfloat16()
    exact = torch.autograd.grad(layer(values.float()).sum(), layer.weight)[0]
    kernels = convolutions_for_training(layer, torch.device("cpu"), torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), kernels:
        output = layer(values)
    (found,) = torch.autograd.grad(output.sum(), layer.weight)
    assert output.dtype == torch.bfloat16 and torch.equal(found, exact) == in_float


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("mask_type", [torch.bool, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_attention_runs_in_float32(tokens, mask_type, autocast):
    torch.manual_seed(0)
    heads = [torch.randn(2, 4, each, 16).bfloat16() for each in (tokens, 9, 9)]
    mask = (torch.arange(9) > 2).to(mask_type).expand(2, 1, tokens, 9)
    with FloatAttention(), torch.autocast("cpu", torch.bfloat16, autocast):
        found = functional.scaled_dot_product_attention(*heads, attn_mask=mask)
    mask = mask.float() if mask.is_floating_point() else mask
    wanted = functional.scaled_dot_product_attention(*(each.float() for each in heads), mask)
    assert torch.equal(found, wanted.bfloat16())
