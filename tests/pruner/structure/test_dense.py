"""The dense part of models that take lists of images, or end in steps that depend on the data."""

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.ops import nms

from infoprune import find_units
from infoprune.forward.inputs import call, map_tensors, tensors_in
from infoprune.forward.outputs import select_output, selected_output
from infoprune.forward.whole import answered_by, dense_inputs, dense_part, whole
from infoprune.runs.records import EVERY_OUTPUT
from infoprune.structure.dense import Trace, form_of, keep_dense_part


def pyramid():
    return BackboneWithFPN(ResNet(BasicBlock, [1] * 4), {"layer1": "0", "layer2": "1"}, [64, 128], 32)


class Flat(nn.Module):
    """Its own forward pass joins the layers, and then picks boxes."""

    def __init__(self):
        super().__init__()
        self.near, self.far, self.head = (
            nn.Conv2d(3, 8, 3, 2, 1),
            nn.Conv2d(8, 8, 3, 2, 1),
            nn.Conv2d(16, 5, 1),
        )

    def forward(self, images):
        near = self.near(torch.stack(list(images)) - 0.5).relu()
        far = nn.functional.interpolate(self.far(near), near.shape[2:])
        rows = self.head(torch.cat([near, far], 1)).flatten(2).mT
        return [each[nms(each[:, :4].cumsum(1), each[:, 4], 0.5)] for each in rows]


def anchors():
    return AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3)


SIZES = {"min_size": 64, "max_size": 96}
MODELS = {
    "retinanet": (
        lambda: detection.RetinaNet(pyramid(), 3, anchor_generator=anchors(), score_thresh=0, **SIZES),
        ["backbone", "head"],
    ),
    "two stages": (
        lambda: detection.FasterRCNN(
            pyramid(), 3, rpn_anchor_generator=anchors(), rpn_post_nms_top_n_test=8, **SIZES
        ),
        ["backbone", "rpn.head"],
    ),
    "flat": (Flat, ["near", "far", "head"]),
}


@torch.no_grad()
@pytest.mark.parametrize("name", MODELS)
def test_the_whole_model_answers_as_its_dense_part_does(name):
    torch.manual_seed(0)
    model, images = MODELS[name][0]().eval(), list(torch.rand(3, 3, 64, 96))
    before = model(images)
    keep_dense_part(model, form_of([torch.zeros(3, 64, 64)]))
    select_output(model, EVERY_OUTPUT, False)
    assert list(dense_part(model).calls) == MODELS[name][1]
    torch.testing.assert_close(whole(model)(images), before)

    def answers(change):
        def run(inputs):
            return map_tensors(change, selected_output(model, call(model, inputs)))

        with answered_by(model, dense_inputs(model, images), run) as served:
            for parameter in (
                each for path in MODELS[name][1] for each in served.get_submodule(path).parameters()
            ):
                parameter.zero_()  # So that only `run` can have given the answer.
            return served(images)

    torch.testing.assert_close(answers(lambda each: each), before)
    assert not torch.equal(next(tensors_in(answers(lambda each: each + 0.3))), next(tensors_in(before)))


def test_only_a_choice_after_the_last_layer_ends_the_dense_part():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.expert, self.head = nn.Linear(4, 1), nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, x):
            chosen = (self.gate(x)[:, 0] > -9).nonzero()[:, 0]
            return self.head(x.index_add(0, chosen, self.expert(x[chosen])))

    assert not Trace(Routed(), torch.zeros(1, 4)).ends_by_value
    assert Trace(Flat(), torch.zeros(1, 3, 8, 8)).ends_by_value


def test_a_skip_in_the_code_around_the_dense_part_is_not_removed():
    class Skipping(Flat):
        def forward(self, images):
            near = self.near(torch.stack(list(images))).relu()
            near = near + nn.functional.interpolate(self.far(near), near.shape[2:])
            return list(self.head(torch.cat([near, -near], 1)))

    keep_dense_part(model := Skipping(), form_of([torch.zeros(3, 8, 8)]))
    (unit,) = find_units(model, torch.rand(1, 3, 8, 8))
    assert not unit.removable and "around the dense part" in unit.reason
