"""One small member of each of many timm families, from finding its units to an ONNX file."""

import pytest
import safetensors.torch
import timm
import torch
from toys import classify
from zoo import randomise

from infoprune import find_units, remove_units
from infoprune.backends import BACKENDS
from infoprune.forward.logits import Logits
from infoprune.forward.modes import batch_norms
from infoprune.forward.outputs import agree
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut
from infoprune.sources.matching import load_weights
from infoprune.sources.weights import plain_state, read_weights
from infoprune.stages.training.distill import Teacher
from infoprune.stages.training.optimizers import Schedule
from infoprune.stages.training.step import Stepper
from infoprune.stages.workers.group import Workers
from infoprune.stages.workers.parallel import Parallel
from infoprune.structure.discovery import analyse

# Each is defined in another of timm's modules.
MEMBERS = """
    test_resnet tinynet_e test_convnext test_vit test_nfnet test_byobnet test_mambaout
    mobilenetv3_small_050 regnetx_002 rexnet_100 dpn48b hrnet_w18_small densenet121 ghostnet_050 resnetv2_18
    legacy_seresnet18 resnest14d skresnet18 dla34 cs3darknet_s ese_vovnet19b_dw legacy_xception xception41
    hardcorenas_a hgnetv2_b0 fasternet_t0 starnet_s050 repghostnet_050 repvit_m0_9 edgenext_xx_small
    mobilevit_xxs efficientvit_b0 efficientformerv2_s0 poolformer_s12 inception_next_atto pvt_v2_b0
    coat_lite_tiny pit_ti_224 resmlp_12_224 deit_tiny_distilled_patch16_224 swiftformer_xs shvit_s1
    fastvit_t8 focalnet_tiny_srf levit_128s
""".split()  # noqa: SIM905
FIXED_SIZE = {
    "test_vit",
    "efficientformerv2_s0",
    "coat_lite_tiny",
    "pit_ti_224",
    "resmlp_12_224",
    "levit_128s",
}
FIXED_SIZE |= {"deit_tiny_distilled_patch16_224"}


def test_they_are_of_different_families():
    assert len({timm.models._registry._model_to_module[name] for name in MEMBERS}) == len(MEMBERS) >= 40


@pytest.mark.sweep
@pytest.mark.parametrize("name", MEMBERS)
def test_family(name, tmp_path):
    torch.manual_seed(0)
    model, task = randomise(timm.create_model(name, num_classes=7)), classify(list("abcdefg"))
    images = torch.randn(4, *(model.pretrained_cfg["input_size"] if name in FIXED_SIZE else (3, 64, 64)))
    for norm in batch_norms(model):  # Arbitrary statistics let a deep stream overflow.
        norm.training, norm.momentum = True, 0.5
    with torch.no_grad():
        model(torch.randn(8, *images.shape[1:]))
    model.eval()
    removed = [unit.name for unit in find_units(model, images) if unit.removable][::2]
    assert removed
    pruned, structure = remove_units(model, removed, images), analyse(model, images)
    assert sum(each.numel() for each in pruned.parameters()) < structure.graph.params

    teacher, losses = Teacher(model, structure, images[:1], task), []
    for student in (model, pruned):
        with teacher.watching(student), torch.no_grad():
            losses.append(teacher.loss(student(images), teacher.targets(images)))
    assert losses[0] < 1e-4 < losses[1]

    before, optimizers = (
        plain_state(pruned),
        Schedule(1, "muon", 1e-3).optimizers(pruned, structure.graph.head),
    )
    step = Stepper(
        Parallel(Logits(pruned.train(), False)),
        optimizers,
        task,
        teacher,
        Workers(torch.device("cpu")),
        "fp32",
    )
    assert step(iter([(images, torch.arange(4))]), [1.0], 1.0).isfinite()
    assert any(not torch.equal(value, before[key]) for key, value in pruned.named_parameters())

    safetensors.torch.save_file(plain_state(pruned), tmp_path / "weights")
    loaded = replay(timm.create_model(name, num_classes=7), [Cut.removing(removed)], images[:1])
    load_weights(loaded, read_weights(tmp_path / "weights"), name, strict=True)
    with torch.no_grad():
        expected = pruned.eval()(images)
        assert torch.equal(loaded.eval()(images), expected)
    runtime = BACKENDS["onnx"]()
    assert agree(runtime.open(runtime.export(loaded, images, {}), 1)(images), expected)
