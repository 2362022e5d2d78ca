"""A model with the weights of the checkpoint that `--weights` names."""

from dataclasses import replace

from torch import nn

from infoprune import sources
from infoprune.forward.copying import bare
from infoprune.sources import Built, Request
from infoprune.sources.heads import fit_head_to, other_class_count
from infoprune.sources.matching import load_weights, matches
from infoprune.sources.weights import State


def with_checkpoint(
    source: str, request: Request, state: State, origin: str, is_known: bool
) -> tuple[Built, Request]:
    """The checkpoint decides the numbers of channels and classes, where the source can follow."""
    built = sources.build(source, request)
    stem = matches(state, built.model)[0].found.get("conv1.weight")
    if source in sources.BUILT_IN and stem is not None and stem.ndim == 4:
        request = replace(request, channels=stem.shape[1])
        built = sources.build(source, request)
    if (count := other_class_count(state, built.model)) not in (None, request.classes):
        request = replace(request, classes=count)
        built = sources.build(source, request)
    if built.rename and matches(state, built.model)[0].missing:
        state = built.rename(state)
    fill(built.model, state, origin, is_known)
    return replace(built, pretrained=True), request


def fill(model: nn.Module, state: State, origin: str, is_known: bool) -> None:
    """`is_known` is for a run that has begun: its fingerprint tells whether these are its weights."""
    fit_head_to(bare(model), state, relu_head=is_known)
    load_weights(model, state, origin, is_known=is_known)
