"""The settings of training."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool
from pydantic.types import NonNegativeFloat, PositiveFloat, PositiveInt

from ..config.fields import Component, Share, setting

USUAL_BATCH_SIZE = 64


class TrainingConfig(Component):
    """training"""

    epochs: NonNegativeFloat | None = setting(
        None,
        "retraining",
        "retraining epochs over all stages; 0 refits in closed form (default: by the size of the data)",
    )
    distill: StrictBool = setting(
        True, "retraining", "learn from the original model's logits and feature maps"
    )
    optimizer: Literal["muon", "sgd", "adam", "adamw", "radam", "rmsprop", "adagrad", "adadelta"] | None = (
        setting(None, "retraining", "for retraining (default: muon, or adamw for texts)")
    )
    lr: PositiveFloat | None = setting(None, "retraining", "peak rate (default: by optimizer and model)")
    weight_decay: NonNegativeFloat | None = setting(None, "retraining", "(default: by optimizer)")
    schedule: Literal["linear", "cosine", "step", "multistep"] = setting(
        "linear", "retraining", "how the rate falls"
    )
    milestones: tuple[Share, ...] = setting(
        (0.5, 0.75), "retraining", "shares of a stage where multistep divides the rate by 10"
    )
    warmup: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.05, "retraining", "share of a stage in which the rate rises"
    )
    train_epochs: NonNegativeFloat | None = setting(
        None,
        "stage 0 training",
        "epochs of stage 0 (default: until validation stops improving, or 0 with trained weights)",
    )
    train_lr: PositiveFloat | None = setting(None, "stage 0 training", "peak rate of stage 0")
    batch_size: Annotated[int, Field(ge=2)] | None = setting(
        None,
        "training",
        f"samples per step, over all workers (default: {USUAL_BATCH_SIZE}; for a language model, "
        "about 1,000 tokens, or 8,000 on GPUs)",
    )
    accumulate: PositiveInt = setting(1, "training", "passes that each step is split into, to save memory")
    parallel: Literal["ddp", "fsdp"] = setting(
        "ddp", "training", "whether each worker holds the whole model in training, or a slice of it"
    )
    adascale: StrictBool = setting(
        False, "retraining", "scale SGD's rate and schedule from a batch of one pass to the whole batch"
    )
    augment: Literal["auto", "none", "crop", "flip", "crop-flip", "zoom", "zoom-flip"] = setting(
        "auto",
        "training",
        "random shifts (crop), resized crops and brightness (zoom) and mirroring (flip); "
        "auto zooms from 64 pixels up, mirrors only if the model answers mirrored images alike, "
        "and swaps a tagger's rare tokens",
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "training",
        "auto is bf16 on GPUs that have it, and on such CPUs for texts and from 64 pixels up",
    )
    checkpoint_seconds: PositiveFloat = setting(60.0, None, "time between checkpoints")
    checkpoint_steps: PositiveInt | None = setting(None, None, "also save every so many steps")
