"""Users' own modules, each named for the topology that it covers."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional
from zoo import randomise

from infoprune import find_units, remove_units, score_units
from infoprune.backends.clock import Clock
from infoprune.metrics import energy_distance, fisher_divergence, mutual_information

IMAGES = torch.randn(12, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(3).repeat(4)


def conv(inputs=8, outputs=8):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Block(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def network(*blocks, width=8):
    return randomise(
        nn.Sequential(conv(3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))
    )


def in_place(self, x):
    out = self.a(x)
    out += x
    return out.relu_()


def two_branches(self, x):
    x = x + self.a(x)
    return x + functional.dropout(self.b(x), 0.5, self.training)


def listing(model):
    return {unit.name: unit.reason for unit in find_units(model, IMAGES)}


def same_after_removal(model, names, *zeroed):
    pruned, reference = remove_units(model, names, IMAGES), copy.deepcopy(model)
    for path in zeroed:
        for parameter in reference.get_submodule(path).parameters():
            nn.init.zeros_(parameter)
    torch.testing.assert_close(pruned(IMAGES), reference(IMAGES))
    assert not torch.allclose(pruned(IMAGES), model(IMAGES))
    pruned.train()(IMAGES).sum().backward()
    assert all(parameter.grad is not None for parameter in pruned.parameters())
    return pruned.eval()


@pytest.mark.parametrize("score", ["energy", "fisher", "shannon"])
def test_the_branch_is_scored_before_an_in_place_addition(score):
    model = network(Block(in_place, a=conv()))
    images, labels = torch.randn(1500, 3, 8, 8), torch.arange(3).repeat(500)  # More than one chunk.
    images += labels[:, None, None, None]
    stream = model[0](images).detach()
    branch = model[1].a(stream)
    expected = {
        "energy": lambda: energy_distance(branch, labels),
        "fisher": lambda: fisher_divergence(branch, labels, noise_variance=float(stream.var(0).mean())),
        "shannon": lambda: mutual_information(branch, labels),
    }[score]()
    scores = score_units(model, [(images, labels)], score)
    assert scores.dtype == np.float64
    assert scores.tolist() == [[pytest.approx(expected, rel=1e-4)]]


def test_an_in_place_relu_does_not_write_into_the_previous_output():
    same_after_removal(network(nn.Tanh(), Block(in_place, a=conv())), ["2"], "2.a")
    outside = Block(lambda self, x: x + self.a(x), a=conv())
    same_after_removal(network(nn.Tanh(), outside, nn.ReLU(inplace=True)), ["2"], "2.a")


def test_functional_dropout_follows_the_mode():
    pruned = same_after_removal(network(Block(two_branches, a=conv(), b=conv())), ["1.a"], "1.a")
    assert listing(pruned) == {"1.b": None}
    assert torch.equal(pruned(IMAGES), pruned(IMAGES))
    assert not torch.equal(pruned.train()(IMAGES), pruned(IMAGES))


def test_stochastic_depth_follows_the_mode():
    layer = torchvision.ops.StochasticDepth(0.5, "row")
    model = network(
        Block(lambda self, x: (y := x + self.a(x)) + self.drop(self.b(y)), a=conv(), b=conv(), drop=layer)
    )
    pruned = remove_units(model, ["1.a"], IMAGES)
    assert torch.equal(pruned(IMAGES), pruned(IMAGES))
    assert not torch.equal(pruned.train()(IMAGES), pruned.eval()(IMAGES))


def test_stochastic_depth_by_a_coin_flip():
    def coin(self, x):
        return x if self.training and torch.rand(1).item() < 0.5 else x + self.a(x)

    same_after_removal(network(Block(coin, a=conv())), ["1"], "1.a")


def test_embeddings_and_masks_are_no_units():
    def decorate(self, x):
        return x + self.position + x.new_zeros(x.shape) + self.a(self.position)

    assert listing(network(Block(decorate, position=nn.Parameter(torch.ones(1, 8, 8, 8)), a=conv()))) == {}


def test_a_projection_stays():
    body = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 16))
    model = network(
        Block(lambda self, x: self.a(x) + self.down(x), a=body, down=nn.Conv2d(8, 16, 1)), width=16
    )
    assert isinstance(same_after_removal(model, ["1"], "1.a")[1].down, nn.Conv2d)


def test_a_layer_scale_and_pre_norm_go_with_the_branch():
    parts = {"norm": nn.GroupNorm(1, 8), "a": conv(), "scale": nn.Parameter(torch.ones(8, 1, 1))}
    model = network(Block(lambda self, x: x + self.scale * self.a(self.norm(x)), **parts))
    assert not list(same_after_removal(model, ["1"], "1.a")[1].parameters())


def test_a_loop_in_the_outermost_forward():
    def loop(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.view(x.size(0), -1))

    blocks = nn.ModuleList(conv() for _ in range(3))
    model = randomise(Block(loop, stem=conv(3), blocks=blocks, head=nn.Linear(512, 3)))
    pruned = same_after_removal(model, ["blocks.0", "blocks.2"], "blocks.0", "blocks.2")
    assert listing(pruned) == {"blocks.1": None}
    assert np.isfinite(score_units(model, [(IMAGES, LABELS)])).sum() == 3


def test_an_addition_handed_to_a_child():
    output = Block(lambda self, hidden, skip: self.b(hidden) + skip, b=conv())
    model = network(Block(lambda self, x: self.output(self.a(x).relu(), x), a=conv(), output=output))
    assert not list(same_after_removal(model, ["1"], "1.output")[1].parameters())


def test_parallel_branches_on_one_stream():
    model = network(Block(lambda self, x: x + self.a(x) + self.b(x), a=conv(), b=conv()))
    same_after_removal(model, ["1.b"], "1.b")


def test_a_long_skip_leaves_the_blocks_inside_it_removable():
    inner = nn.Sequential(*(Block(in_place, a=conv()) for _ in range(2)))
    model = network(Block(lambda self, x: x + self.body(x), body=inner))
    assert listing(model) == {
        "1.body.0": None,
        "1.body.1": None,
        "1": "its skip connection goes around other units",
    }
    pruned = same_after_removal(model, ["1.body.1"], "1.body.1")
    assert listing(pruned) == {"1.body.0": None, "1": "its skip connection goes around other units"}


def test_a_view_of_a_parameter_handed_to_a_module():
    block = Block(
        lambda self, x: x + self.a(x) * self.b(self.token.expand_as(x)),
        a=conv(),
        b=conv(),
        token=nn.Parameter(torch.ones(8, 1, 1)),
    )
    assert not list(same_after_removal(network(block), ["1"], "1.a")[1].parameters())


def test_a_unit_that_feeds_only_other_branches_is_not_removable():
    def fuse(self, x):
        side = x + self.a(x)
        return (x + self.b(side)) * (x + self.c(side))

    assert listing(network(Block(fuse, a=conv(), b=conv(), c=conv())))["1.a"] == "it feeds only other units"


def test_half_of_a_split_is_no_skip_connection():
    def shuffle(self, x):
        left, right = x.chunk(2, 1)
        return torch.cat([left, self.a(right)], 1)

    assert listing(network(Block(shuffle, a=conv(4, 4)))) == {}


@pytest.mark.parametrize("batch_first", [True, False])
def test_torch_transformer_encoder(batch_first):
    def attend(self, x):
        tokens = x.flatten(2).permute((0, 2, 1) if batch_first else (2, 0, 1))
        return self.head(self.encoder(tokens).mean(int(batch_first)))

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = randomise(nn.Sequential(conv(3), Block(attend, encoder=encoder, head=nn.Linear(8, 3))))
    names = list(listing(model))
    assert len(names) == 4
    same_after_removal(model, [names[0], names[3]], names[0], "1.encoder.layers.1.linear2")
    seen = []
    encoder.layers[0].dropout1.register_forward_hook(lambda _module, _args, out: seen.append(out))
    model(IMAGES)
    expected = energy_distance(seen[0] if batch_first else seen[0].transpose(0, 1), LABELS)
    assert score_units(model, [(IMAGES, LABELS)])[0, 0] == pytest.approx(expected, abs=1e-5)


def test_a_block_that_branches_on_data_is_not_removable():
    moody = Block(lambda self, x: x + self.a(x) * (1 if x.sum() > 0 else 2), a=conv())
    model = network(moody, Block(in_place, a=conv()))
    assert listing(model) == {"1": "it branches on the data", "2": None}
    with pytest.raises(ValueError, match="1 cannot be removed: it branches on the data"):
        remove_units(model, ["1", "2"], IMAGES)


def test_a_module_used_twice_is_not_removable():
    block, shared = Block(in_place, a=conv()), conv()
    model = network(block, block, Block(in_place, a=shared), Block(in_place, a=shared))
    assert all("more than once" in reason for reason in listing(model).values())
    assert np.isfinite(score_units(model, [(IMAGES, LABELS)])).tolist() == [[True] * 3]


def test_a_middle_dense_layer_equals_zeroed_consumer_weights():
    model = randomise(torchvision.models.DenseNet(4, (3, 2), 8, num_classes=3))
    images, reference = torch.randn(2, 3, 32, 32), copy.deepcopy(model)
    pruned = remove_units(model, ["features.denseblock1.denselayer2"], images)
    for consumer in (reference.features.denseblock1.denselayer3.conv1, reference.features.transition1.conv):
        consumer.weight.data[:, 12:16] = 0
    torch.testing.assert_close(pruned(images), reference(images))
    assert pruned.features.transition1.conv.in_channels == 16
    model.features.denseblock1.denselayer2.conv2.weight.data.zero_()
    assert not torch.allclose(pruned(images), model(images), atol=1e-4)


def test_dense_layers_concatenated_in_one_forward():
    def dense(self, x):
        a = self.a(x).relu()
        b = self.b(torch.cat([x, a], 1)).relu()
        return self.mix(torch.cat([x, a, b], 1))

    model = network(Block(dense, a=conv(8, 4), b=conv(12, 4), mix=conv(16)))
    assert listing(same_after_removal(model, ["1.a"], "1.a")) == {"1.b": None}


def test_measuring_leaves_no_trace():
    model = network(Block(in_place, a=nn.Sequential(conv(), nn.BatchNorm2d(8)))).train()
    model[0].eval()

    def state():
        modules = [
            (each.training, len(each._forward_hooks), len(each._forward_pre_hooks), set(vars(each)))
            for each in model.modules()
        ]
        return modules, {key: (value.tolist(), value.stride()) for key, value in model.state_dict().items()}

    before, rng_state = state(), torch.get_rng_state()
    find_units(model, IMAGES)
    score_units(model, [(IMAGES, LABELS)])
    pruned = remove_units(model, ["1"], IMAGES)
    clock = Clock(model, IMAGES, batch=2)
    clock.against_reference(clock.serve(model), seconds=0)
    assert state() == before
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert (pruned.training, pruned[0].training) == (True, False)


def test_a_pruned_model_can_be_copied_pickled_and_cast():
    pruned = remove_units(network(Block(two_branches, a=conv(), b=conv())), ["1.a"], IMAGES)
    expected = pruned(IMAGES)
    for twin in (copy.deepcopy(pruned), pickle.loads(pickle.dumps(pruned))):
        torch.testing.assert_close(twin.double()(IMAGES.double()).float(), expected)
    assert torch.equal(pruned(IMAGES), expected)


def test_a_constant_branch_scores_zero_and_a_nan_names_its_unit():
    model = network(Block(in_place, a=conv()), Block(in_place, a=conv()))
    nn.init.zeros_(model[1].a.weight)
    for score in ("energy", "fisher", "shannon"):
        assert score_units(model, [(IMAGES, LABELS)], score)[0, 0] == pytest.approx(0, abs=1e-9)
    model[2].a.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="Unit 2 puts out NaN"):
        score_units(model, [(IMAGES, LABELS)])


def test_a_misspelt_unit_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"Did you mean layer1\.0"):
        remove_units(torchvision.models.resnet18(), ["layer1_0"], IMAGES)


@pytest.mark.parametrize("form", [tuple, dict])
def test_several_inputs(form):
    class Tagged(nn.Module):
        def __init__(self):
            super().__init__()
            self.tags, self.body = nn.Embedding(3, 3), network(*(Block(in_place, a=conv()) for _ in "ab"))

        def forward(self, images, tags):
            return self.body(images + self.tags(tags)[:, :, None, None])

    model = Tagged()
    inputs = (IMAGES, LABELS) if form is tuple else {"tags": LABELS, "images": IMAGES}
    joined = (IMAGES + model.tags(LABELS)[:, :, None, None]).detach()
    names = [unit.name for unit in find_units(model, inputs)]
    assert names == ["body.1", "body.2"]
    expected = score_units(model.body, [(joined, LABELS)])
    np.testing.assert_allclose(score_units(model, [(inputs, LABELS)]), expected, rtol=1e-4)
    pruned = remove_units(model, ["body.1"], inputs)
    torch.testing.assert_close(pruned(IMAGES, LABELS), remove_units(model.body, ["1"], joined)(joined))
