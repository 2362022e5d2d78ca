"""A model with the weights of the checkpoint that `--weights` names."""

from dataclasses import replace

from infoprune import sources
from infoprune.forward.copying import bare
from infoprune.sources import Built, Request
from infoprune.sources.heads import fit_head_to, other_class_count
from infoprune.sources.matching import load_weights, matches
from infoprune.sources.weights import State


def with_checkpoint(
    source: str, request: Request, state: State, origin: str, relu_head: bool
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
    fit_head_to(bare(built.model), state, relu_head)
    load_weights(built.model, state, origin)
    return replace(built, pretrained=True), request
