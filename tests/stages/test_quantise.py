"""int8 and shift, judged by the files that come out."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import toys
from harness import QUICK, flags, summary, write_stripes
from onnx.numpy_helper import to_array
from torch import nn
from torchvision.ops import SqueezeExcitation
from zoo import ZOO, randomise

import infoprune
from infoprune.backends import BACKENDS
from infoprune.backends.clock import Clock
from infoprune.backends.onnxruntime.int8 import OnnxQuantiser
from infoprune.backends.onnxruntime.ranges import best_range
from infoprune.backends.onnxruntime.session import session_of
from infoprune.backends.timing import Timing
from infoprune.forward.outputs import output_for, relative_error
from infoprune.quantise.fake import FakeQuantize
from infoprune.quantise.shift import rounded, trained_as_shifts
from infoprune.stages import run
from infoprune.stages.config.forms import as_flags
from infoprune.stages.config.parsing import make_config
from infoprune.stages.steps import quantise
from infoprune.stages.steps.recover import Recovery
from infoprune.structure.graph import record_graph

CONSUMER = """
import json, pathlib, sys
sys.modules["infoprune"] = sys.modules["torch"] = None
import numpy, onnxruntime
from PIL import Image
session = onnxruntime.InferenceSession(sys.argv[1])
stored = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
classes, how = stored["classes"], stored["preprocessing"]
right = []
for path in pathlib.Path(sys.argv[2]).glob("*/*"):
    image = Image.open(path).resize(how["size"][::-1], Image.Resampling[how["interpolation"].upper()])
    pixels = ((numpy.asarray(image) / 255 - how["mean"]) / how["std"]).astype("float32").transpose(2, 0, 1)
    right.append(classes[session.run(None, {"images": pixels[None]})[0].argmax()] == path.parent.name)
print(100 * numpy.mean(right))
"""


def timed_by_weights(int8_gain):
    """For `Clock.time_served`: a file's time is its count of weights, and int8 ones go this much faster."""

    def time_served(_clock, served, _seconds):
        weights = [map(to_array, onnx.load_from_string(each.content).graph.initializer) for each in served]
        return Timing(
            [
                sum(one.size / (int8_gain if one.dtype == np.int8 else 1) for one in each) / 1e4
                for each in weights
            ],
            (1, 1),
        )

    return time_served


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    root = tmp_path_factory.mktemp("deploy")
    write_stripes(root / "data/train", 96, (16, 16))
    write_stripes(root / "data/test", 60, (16, 16), seed=1)
    settings = QUICK | {"train_epochs": 8, "epochs": 3, "speedup": 5, "shrink": "width", "preset": "deploy"}
    settings |= {"stages": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Clock, "time_served", timed_by_weights(3))
        patch.setattr(Clock, "time_layers", lambda _, layers, *rest: [each.params / 3e4 for each in layers])
        return run("resnet20", root / "data", out=root / "run", **settings)


def test_the_file_alone_gives_the_runs_accuracy(deployed, cli, tmp_path):
    path, (_, last) = deployed / "stage_01/model.onnx", summary(deployed)["stages"]
    printed = subprocess.run(
        [sys.executable, "-c", CONSUMER, path, deployed.parent / "data/test"], capture_output=True, text=True
    )
    assert float(printed.stdout or "nan") == pytest.approx(last["test_top1"]), printed.stderr
    assert last["test_top1"] > 60 and last["int8"]["float_speedup"] < 2.5 and last["speedup"] >= 5
    measured = json.loads(cli("evaluate", deployed, "--json").out)
    assert (measured["top1"], measured["float_top1"]) == (last["test_top1"], last["int8"]["float_test_top1"])
    for text in (cli("inspect", deployed).out, (deployed / "report.html").read_text()):
        assert "stage_01/model.onnx" in text and "int8 a further" in text
    assert cli("export", deployed, "--to", tmp_path / "m.onnx").code == 0
    assert (tmp_path / "m.onnx").read_bytes() == path.read_bytes()
    assert "holds the float model" in cli("export", deployed, "--to", tmp_path / "m.pt2").err


@pytest.mark.parametrize(("name", "layers"), [("hf-resnet", 15), ("hf-vit", 19), ("hf-convnext", 19)])
def test_every_layer_fuses_stays_close_and_cannot_saturate(name, layers):
    factory, side, _ = ZOO[name]
    model, images = (
        randomise(factory()),
        torch.randn(32, 3, side, side, generator=torch.Generator().manual_seed(0)),
    )
    quantiser = OnnxQuantiser(BACKENDS["onnx"]().export(model, images, {}))
    content = quantiser.quantised(quantiser.calibrate(images.split(8), lambda array: array[None])[0])
    assert OnnxQuantiser.integer_layers(content) == layers
    assert all(
        isinstance(model.get_submodule(path), (nn.Conv2d, nn.Linear)) for path in quantiser.layers.values()
    )
    assert (
        1e-4
        < relative_error(BACKENDS["onnx"]().open(content, 1)(images), output_for(model, images).detach())
        < 0.1
    )
    # Without VNNI, two products of an unsigned activation and a signed weight are summed in 16 bits.
    weights = [
        each
        for each in map(to_array, onnx.load_from_string(content).graph.initializer)
        if each.dtype == np.int8
    ]
    assert 2 * 255 * 60 < 2 * 255 * max(np.abs(each.astype(int)).max() for each in weights) < 2**15


@pytest.mark.parametrize(("scale", "in_integers"), [(1, True), (10, True), (3000, False)])
def test_a_hard_swish_and_a_squeeze_run_in_integers(scale, in_integers, tmp_path):
    torch.manual_seed(0)
    first, last = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 1, bias=False)
    squeeze = SqueezeExcitation(16, 8)
    squeeze.fc1.weight.data /= scale  # Or its gate would be all or nothing.
    model = nn.Sequential(first, nn.Hardswish(), squeeze, last, nn.Flatten()).eval()
    images = scale * torch.randn(16, 3, 8, 8)
    quantiser = OnnxQuantiser(BACKENDS["onnx"]().export(model, images, {}))
    content = quantiser.quantised(quantiser.calibrate([images], lambda array: array[None])[0])
    assert relative_error(BACKENDS["onnx"]().open(content, 1)(images), model(images).detach()) < 0.05
    session_of(content, 1, optimized_model_filepath=str(tmp_path / "fused.onnx"))
    kernels = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert "QLinearGlobalAveragePool" in kernels and "ReduceMean" not in kernels
    assert kernels.isdisjoint({"HardSwish", "HardSigmoid"}) == in_integers


def test_workers_that_see_different_images_get_the_ranges_of_one_that_sees_all():
    from concurrent.futures import ThreadPoolExecutor
    from threading import Barrier

    parts = [scale * torch.randn(4, 3, 12, 12) + scale for scale in (1, -3)]
    quantiser, barrier, rows = (
        OnnxQuantiser(BACKENDS["onnx"]().export(toys.net(), parts[0], {})),
        Barrier(2),
        [None, None],
    )

    def worker(rank):
        def gathered(array):
            rows[rank] = array
            barrier.wait(60)
            return (np.stack(rows), barrier.wait(60))[0]

        return quantiser.calibrate([parts[rank]], gathered)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(worker, (0, 1))
    alone, together = (quantiser.calibrate(each, lambda array: array[None]) for each in (parts[:1], parts))
    assert first == second == together != alone


def test_a_range_leaves_the_least_squared_error():
    values = np.random.default_rng(0).laplace(size=200_000)
    low, high = best_range(np.histogram(values, 1024)[0], values.min(), values.max())

    def error(low, high):
        step = (high - low) / 255
        return np.square(low + ((values.clip(low, high) - low) / step).round() * step - values).mean()

    assert error(low, high) < min(
        0.97 * error(values.min(), values.max()), 1.03 * min(error(-end, end) for end in range(4, 14))
    )


def test_a_lower_power_leaves_rare_spikes_out_of_a_range():
    values = np.append(np.random.default_rng(0).normal(size=200_000), [-60, 60] * 5)
    counts = np.histogram(values, 1024)[0]
    assert best_range(counts, -60, 60, 2)[1] > 20 and 2.5 < best_range(counts, -60, 60, 1)[1] < 5


@pytest.mark.parametrize(
    ("errors", "tried", "chosen"), [([0.01, 0, 0], 1, 0), ([0.4, 0.2, 0.3], 3, 1), ([0.2, 0.3, 0], 2, 0)]
)
def test_tighter_ranges_are_tried_while_the_file_is_far_off_and_they_help(errors, tried, chosen):
    seen, task = [], SimpleNamespace(classes=[0, 1])
    quantiser = SimpleNamespace(quantised=lambda ranges: seen.append(ranges) or ranges)
    step = quantise.Quantisation(0, task, None, None, None)
    assert step._closest(quantiser, [0, 1, 2], errors.__getitem__) == (chosen, (chosen, errors[chosen]))
    assert len(seen) == tried


class Frail(nn.Module):
    """No units. One channel of its third layer dwarfs the others, and the next layer ignores it."""

    def __init__(self, trained):
        super().__init__()
        self.layers = nn.Sequential(*trained)
        with torch.no_grad():
            self.layers[4].weight[0], self.layers[4].bias[0], self.layers[6].weight[:, 0] = 0, 3000, 0

    def forward(self, images):
        return self.layers(images)


@pytest.fixture
def frail():
    torch.manual_seed(0)
    parts = [
        each for width in (3, 16, 16, 16, 16, 16) for each in (nn.Conv2d(width, 16, 3, padding=1), nn.ReLU())
    ]
    model, (images, labels) = (
        nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
        toys.dataset(96).tensors,
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return Frail(model)


@pytest.mark.parametrize(("after", "lowest"), [(torch.relu, -1), (torch.sigmoid, -100)])
def test_no_levels_go_to_values_that_a_relu_would_wipe_out(after, lowest):
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.head = nn.Conv2d(1, 1, 1, bias=False), nn.Conv2d(1, 2, 1)
            nn.init.constant_(self.branch.weight, -100)
            self.skip = nn.Conv2d(1, 1, 1, bias=False)
            nn.init.ones_(self.skip.weight)

        def forward(self, images):
            return self.head(after(self.branch(images) + self.skip(images))).mean((2, 3))

    images = torch.rand(16, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    quantiser = OnnxQuantiser(BACKENDS["onnx"]().export(Summing().eval(), images[:1], {}))
    ranges = quantiser.calibrate([images], lambda array: array[None])[0]
    assert quantiser.layer_ranges(ranges, ())["branch"][1][0] == pytest.approx(lowest, 0.02)


def test_the_layers_that_lose_most_are_left_in_float(frail, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(Clock, "time_served", timed_by_weights(3))
    out = toys.prune(frail, tmp_path / "run", remove=0, quantize="int8", train_epochs=0)
    start, last = summary(out)["stages"]
    assert set(last["int8"]["in_float"]) == {"layers.4", "layers.6"} and last["int8"]["layers"] == 4
    assert last["val_top1"] == pytest.approx(start["val_top1"], abs=2) and start["val_top1"] > 90
    assert (last["macs"], last["epochs"]) == (start["macs"], 0) and "Left in float: layers." in cli(
        "inspect", out
    ).out


@pytest.mark.parametrize(
    ("bearable", "spared", "stages"), [(math.inf, 1, 2), pytest.param(1, 2, 3, marks=pytest.mark.sweep)]
)
def test_layers_in_float_do_not_undo_a_speed_up(frail, tmp_path, monkeypatch, bearable, spared, stages):
    monkeypatch.setattr(Clock, "time_served", timed_by_weights(1.5))
    monkeypatch.setattr(
        Clock, "time_layers", lambda _, layers, *rest: [each.params / 1.5e4 for each in layers]
    )
    monkeypatch.setattr(quantise, "_BEARABLE", bearable)
    settings = {
        "remove": None,
        "speedup": 1.5,
        "stages": 1,
        "shrink": "width",
        "keep": ["layers.4", "layers.6"],
    }
    out = toys.prune(frail, tmp_path / "run", quantize="int8", train_epochs=0, epochs=0, **settings)
    results = summary(out)["stages"]
    assert (len(results[-1]["int8"]["in_float"]), len(results)) == (spared, stages)
    assert results[-1]["speedup"] >= 1.5


def test_a_loss_that_is_spread_is_fine_tuned_away_within_the_same_ranges(frail, tmp_path, monkeypatch):
    calls, quantised = [], OnnxQuantiser.quantised

    def watching(self, ranges, in_float=()):
        calls.extend([(self, ranges, in_float)] if ranges else [])
        return quantised(self, ranges, in_float)

    monkeypatch.setattr(OnnxQuantiser, "quantised", watching)
    monkeypatch.setattr(Clock, "time_served", timed_by_weights(3))
    monkeypatch.setattr(quantise.Quantisation, "_divergence", lambda *_: 1.0)
    out = toys.prune(frail, tmp_path / "run", remove=0, quantize="int8", train_epochs=0, epochs=2)
    (first, ranges, _), (tuned, kept, in_float) = calls[0], calls[-1]
    assert tuned is not first and kept == ranges
    assert {node.output[0] for node in tuned.graph.static().values()} <= kept.keys()
    assert not in_float and not summary(out)["stages"][1]["int8"]["in_float"]


def test_other_work_that_slows_only_int8_costs_no_further_cut(frail, tmp_path, monkeypatch):
    monkeypatch.setattr(Clock, "time_served", timed_by_weights(3))
    monkeypatch.setattr(Clock, "time_layers", lambda _, layers, *rest: [each.params / 3e4 for each in layers])
    monkeypatch.setattr(quantise, "TOLERANCE", math.inf)
    retrain = Recovery.retrain

    def training(*arguments):
        monkeypatch.setattr(Clock, "time_served", timed_by_weights(1.5))
        return retrain(*arguments)

    monkeypatch.setattr(Recovery, "retrain", training)
    settings = {"remove": None, "speedup": 4, "max_drop": 99, "stages": 1, "shrink": "width"}
    out = toys.prune(frail, tmp_path / "run", quantize="int8", train_epochs=0, epochs=0, **settings)
    _, uncut, cut = summary(out)["stages"]
    assert cut["speedup"] >= 4 > uncut["speedup"] > cut["speedup_interval"][0] and cut["timing_noisy"]


def test_layers_in_float_never_make_a_try_slower_than_the_stage_before(frail, tmp_path, monkeypatch):
    monkeypatch.setattr(Clock, "time_served", timed_by_weights(4))
    monkeypatch.setattr(Clock, "time_layers", lambda _, layers, *rest: [each.params / 4e4 for each in layers])
    sparing = quantise.Quantisation._sparing_the_most_sensitive

    def frail_once_cut(self, stage, quantiser, ranges, plain, *others):
        return sparing(self, stage, quantiser, ranges, plain if stage.number > 1 else (plain[0], 0), *others)

    monkeypatch.setattr(quantise.Quantisation, "_sparing_the_most_sensitive", frail_once_cut)
    settings = {
        "remove": None,
        "max_drop": 99,
        "stages": 1,
        "shrink": "width",
        "keep": ["layers.4", "layers.6"],
    }
    out = toys.prune(frail, tmp_path / "run", quantize="int8", train_epochs=0, epochs=0, **settings)
    _, uncut, cut = summary(out)["stages"]
    assert cut["int8"]["divergence"] > quantise.TOLERANCE and cut["speedup"] > 1.2 * uncut["speedup"]


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardswish])
@torch.no_grad()
def test_fake_quantisation_computes_what_the_files_convolutions_do(activation):
    layers = [
        each for width in (3, 16, 16) for each in (nn.Conv2d(width, 16, 3), nn.BatchNorm2d(16), activation())
    ]
    model = randomise(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5)))
    images = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    quantiser = OnnxQuantiser(BACKENDS["onnx"]().export(model, images, {}))
    ranges = quantiser.calibrate([images], lambda array: array[None])[0]
    real = BACKENDS["onnx"]().open(quantiser.quantised(ranges), 1)(images)
    with FakeQuantize(model, record_graph(model, images), quantiser.layer_ranges(ranges, ())):
        faked = model(images)
    assert (faked - real).norm() < 0.3 * (model(images) - real).norm()


def test_float_is_kept_where_int8_is_no_faster(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(Clock, "time_served", timed_by_weights(0.9))
    out = toys.prune(toys.net(), tmp_path / "run", quantize="int8")
    assert summary(out)["stages"][1]["int8"] is None and "int8 was no faster" in cli("inspect", out).out
    assert OnnxQuantiser.integer_layers((out / "stage_01/model.onnx").read_bytes()) == 0


def is_shift(weight):
    return np.isin(np.abs(np.frexp(np.asarray(weight))[0]), (0, 0.5)).all()


def test_rounding_gives_the_nearest_of_31_values():
    weight = torch.randn(3000, generator=torch.Generator().manual_seed(0)) ** 7
    top = rounded(weight).abs().max()
    levels = torch.tensor([0, *(sign * top / 2**step for sign in (1, -1) for step in range(15))])
    assert 2 / 3 * top <= weight.abs().max() * 4 / 3 and weight.abs().max() <= 1.5 * top and is_shift(levels)
    assert torch.equal(rounded(weight), levels[(weight[:, None] - levels).abs().argmin(1)])
    assert torch.equal(rounded(rounded(weight)), rounded(weight)) and not rounded(torch.zeros(3)).any()


def test_gradients_go_straight_through():
    model, inputs = nn.Sequential(nn.Linear(2, 1, bias=False)), torch.tensor([[1.0, 10.0]])
    model[0].weight.data = torch.tensor([[0.3, -0.9]])
    with trained_as_shifts(model, ["0"]):
        (output := model(inputs)).backward()
        assert output.item() == 0.25 - 10 and torch.equal(model[0].weight.grad, inputs)
        assert model.state_dict()["0.weight"][0, 0] == 0.3
    assert model[0].weight.tolist() == [[0.25, -1]]


@pytest.mark.parametrize(("remove", "layers"), [(0, None), (1, 3)])
def test_load_and_the_exports_give_powers_of_two(tmp_path, cli, remove, layers):
    out = toys.prune(
        toys.net(), tmp_path / "run", remove=remove, quantize="shift", shift_layers=layers, epochs=6
    )
    stages, model = summary(out)["stages"], infoprune.load(out, model=toys.Net())
    shifted = [name for name, each in model.named_parameters() if each.ndim > 1 and is_shift(each.detach())]
    matrices = [name for name, each in model.named_parameters() if each.ndim > 1]
    assert (
        shifted == matrices[-(layers or 0) :] == [f"{name}.weight" for name in stages[-1]["shift"]["layers"]]
    )
    assert (
        len(stages) == 2 + remove
        and sum(each["epochs"] for each in stages[1:]) == 6
        and stages[-1]["val_top1"] > 90
    )
    assert "5 bits each" in (text := cli("inspect", out).out) and "no speed on an ordinary CPU" in text
    assert cli("export", out, "--architecture", f"{toys.__file__}:Net", "--to", tmp_path / "m.onnx").code == 0
    weights = [
        each for each in map(to_array, onnx.load(tmp_path / "m.onnx").graph.initializer) if each.ndim > 1
    ]
    assert sum(map(is_shift, weights)) == len(shifted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantize": "int8", "runtime": "torch"}, "--runtime torch has no int8"),
        ({"preset": "deploy", "runtime": "torch"}, "--runtime torch has no int8"),
        ({"preset": "deploy", "runtime": "onnx-cuda"}, "--runtime onnx-cuda has no int8"),
        ({"shift_layers": 2}, "needs --quantize shift"),
        ({"quantize": "shift", "shift_layers": 21}, "has 20 layers"),
        ({"remove": 0}, "would change nothing"),
        ({"preset": "deploy"}, '".[onnx]"'),
    ],
)
def test_conflicts_and_a_missing_extra_are_refused_before_any_work(
    trained, tmp_path, refused, monkeypatch, settings, message
):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert message in refused("run", *flags(out=tmp_path / "run", **trained | settings))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (4, "int8", 1, None)),
        ({"speedup": 4}, (4, "int8", None, None)),
        ({"remove": 0}, (1, "int8", None, None)),
        ({"quantize": "none", "shrink": "width,depth", "max_drop": 2, "epochs": 10}, (2, "none", 2, 10)),
    ],
)
def test_other_flags_override_the_deploy_preset(given, expected):
    from infoprune.stages.cli.parser import parse

    config = make_config({"preset": "deploy"} | given)
    assert (
        len(config.search.shrink),
        config.serving.quantize,
        config.target.max_drop,
        config.training.epochs,
    ) == expected
    assert (
        config.serving.runtime == "onnx" and make_config(parse(["run", *as_flags(config)]).settings) == config
    )
