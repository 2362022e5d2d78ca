"""Architectures for the contract test: a factory, an image size and the count of removable units."""

import json
import sys
from pathlib import Path

import safetensors.torch
import timm
import torch
import torchvision
import transformers
from torch import nn

from infoprune import remove_units
from infoprune.forward.outputs import main_output, relative_error
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut
from infoprune.sources import Request, build


def vision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=7, **options)


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=7, **options)


def hugging_face(kind, **options):
    def factory():
        config = transformers.AutoConfig.for_model(kind, num_labels=7, **options)
        return transformers.AutoModelForImageClassification.from_config(config)

    return factory


def built_in(name):
    return lambda: build(name, Request(classes=7)).model


SMALL_VIT = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 3, "image_size": 32}
ZOO = {
    "resnet56": (built_in("resnet56"), 16, 27),
    "resnet110": (built_in("resnet110"), 16, 54),
    "resnet164": (built_in("resnet164"), 16, 54),
    "densenet40": (built_in("densenet40"), 16, 36),
    "densenet100": (built_in("densenet100"), 16, 48),
    "resnet18": (vision("resnet18"), 64, 8),
    "resnet50": (vision("resnet50"), 64, 16),
    "resnext50": (vision("resnext50_32x4d"), 64, 16),
    "regnet_y": (vision("regnet_y_400mf"), 64, 16),
    "mobilenet_v2": (vision("mobilenet_v2"), 64, 10),
    "mobilenet_v3": (vision("mobilenet_v3_large"), 64, 10),
    "efficientnet_b0": (vision("efficientnet_b0"), 64, 9),
    "convnext_tiny": (vision("convnext_tiny"), 64, 18),
    "vit_b_16": (vision("vit_b_16", image_size=32), 32, 24),
    "swin_t": (vision("swin_t"), 64, 24),
    "densenet121": (vision("densenet121"), 64, 58),
    "timm-resnetv2": (from_timm("resnetv2_50"), 64, 16),
    "timm-res2net": (from_timm("res2net50_26w_4s"), 64, 16),
    "timm-densenet121": (from_timm("densenet121"), 64, 58),
    "timm-convnextv2": (from_timm("convnextv2_atto", drop_path_rate=0.1), 64, 12),
    "timm-deit3": (from_timm("deit3_small_patch16_224", img_size=32, depth=4), 32, 8),
    "timm-swin": (from_timm("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2, 2, 2)), 64, 16),
    "timm-mixer": (from_timm("mixer_s32_224", img_size=64), 64, 16),
    "timm-poolformer": (from_timm("poolformer_s12"), 64, 24),
    "timm-ghostnet": (from_timm("ghostnet_050"), 64, 16),
    "timm-rexnet": (from_timm("rexnet_100"), 32, 11),
    "timm-dpn": (from_timm("dpn48b"), 32, 16),
    "timm-hrnet": (from_timm("hrnet_w18_small"), 32, 27),
    "hf-resnet": (hugging_face("resnet", depths=[2, 2], hidden_sizes=[32, 64], embedding_size=16), 32, 4),
    "hf-vit": (hugging_face("vit", intermediate_size=96, **SMALL_VIT), 32, 6),
    "hf-dinov2": (hugging_face("dinov2", patch_size=8, **SMALL_VIT), 32, 6),
    "hf-convnext": (hugging_face("convnext", depths=[1, 1, 2, 1], hidden_sizes=[8, 16, 24, 32]), 64, 5),
    "hf-swin": (
        hugging_face("swin", image_size=32, embed_dim=24, depths=[2, 2], num_heads=[2, 2], window_size=4),
        32,
        8,
    ),
}


@torch.no_grad()
def randomise(model, seed=0):
    """Fresh models hide wrong removals behind zeroed heads, norms and layer scales."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.squeeze().ndim > 1:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
        else:
            parameter.copy_(0.1 * noise + (0 if name.endswith("bias") else 0.8))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.copy_(0.1 * torch.randn(module.num_features, generator=generator))
            module.running_var.copy_(0.5 + torch.rand(module.num_features, generator=generator))
    return model.eval()


@torch.no_grad()
def reload_all(folder):
    for path in Path(folder).glob("*.safetensors"):
        state = safetensors.torch.load_file(path)
        images, logits = state.pop("images"), state.pop("logits")
        with safetensors.safe_open(path, "pt") as file:
            model, given = ZOO[path.stem][0](), file.metadata()
        if "plan" in given:
            model = replay(model, [Cut(**each) for each in json.loads(given["plan"])], images)
        else:
            model = remove_units(model, given["removed"].split(), images)
        model.load_state_dict(state)
        assert relative_error(main_output(model.eval()(images)), logits) < 1e-5, path.stem
        print(path.stem)


if __name__ == "__main__":
    torch.set_num_threads(1)
    reload_all(sys.argv[1])
