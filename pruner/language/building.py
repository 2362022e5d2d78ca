"""Building a causal model's own class anew from a changed config, around weights that exist already."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..forward.copying import Uninitialised, copied
from ..sources.modeling_pruned import restructure
from ..structure.recording import UnrecordableError
from ..structure.surgery import refuse_to_save
from .layout import container_of
from .notes import drop_notes, notes_of, set_notes

_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens", "begin_suppress_tokens")


def skipping(model: nn.Module, paths: Sequence[str]) -> dict[str, Any]:
    """What `restructure` takes. An attention knows its place in the cache, and returns its weights too."""
    parts = {path: 2 if hasattr(model.get_submodule(path), "layer_idx") else None for path in paths}
    skipped = {path: {"parts": n, "channels": None, "stride": 1, "adds": False} for path, n in parts.items()}
    return {"skipped": skipped, "factored": [], "shapes": {}, "sizes": {}}


def rebuilt(
    model: Any,
    settings: Mapping[str, Any] | None = None,
    weights: Mapping[str, Tensor] | None = None,
    without: Sequence[str] = (),
    **notes: Any,
) -> Any:
    """A model with these settings and weights changed, and these layers gone. It shares all other weights."""
    (path, layers), config = container_of(model), model.config
    stays = {name: f"{path}.{name}" not in without for name in layers._modules}
    fields = {  # Such as `layer_types`.
        name: [each for each, kept in zip(value, stays.values(), strict=True) if kept]
        if isinstance(value, list) and len(value) == len(stays) and not name.endswith(("_id", "tectures"))
        else value
        for name, value in config.to_dict().items()
    }
    changed = {"num_hidden_layers": sum(stays.values())} | dict(settings or {})
    fields |= {config.attribute_map.get(name, name): value for name, value in changed.items()}
    with Uninitialised():
        new = type(model)(type(config).from_dict(fields))
    new.generation_config = copy.deepcopy(model.generation_config)
    own = new.get_submodule(path)
    own._modules = dict(zip(filter(stays.get, stays), own, strict=True))
    known = replace(notes_of(model), **notes)
    gone = tuple(f"{each}." for each in without)
    set_notes(new, known := replace(known, skipped=tuple(p for p in known.skipped if not p.startswith(gone))))
    restructure(new, skipping(new, known.skipped))
    state = model.state_dict() | dict(weights or {})
    for name, tensor in new.state_dict(keep_vars=True).items():
        if tensor.shape != state[name].shape:
            raise UnrecordableError("the stock architecture cannot describe that shape")
        tensor.data = state[name]
    return new.to(model.device).eval()


def as_stock(model: Any) -> Any:
    """The model as `transformers` would open it: with a cache, and its layers numbered without gaps."""
    new = rebuilt(model, {"use_cache": True})
    path, layers = container_of(new)
    names = {f"{path}.{old}.": f"{path}.{number}." for number, old in enumerate(layers._modules)}
    layers._modules = {str(number): each for number, each in enumerate(layers)}
    skipped = [
        each.replace(old, now, 1)
        for each in notes_of(new).skipped
        for old, now in names.items()
        if each.startswith(old)
    ]
    set_notes(new, replace(notes_of(new), skipped=tuple(skipped)))
    for name in _TOKEN_SETTINGS if notes_of(new).kept is not None else ():
        setattr(new.generation_config, name, renumbered(new, getattr(new.generation_config, name, None)))
    return new


def handed_over(model: Any) -> Any:
    """The same as a model of the user's own, which nothing here knows from any other."""
    stock = as_stock(model)
    if notes_of(stock).skipped:
        vars(stock)["save_pretrained"] = refuse_to_save
    drop_notes(stock)
    return stock


def renumbered(model: nn.Module, ids: int | list[int] | None) -> int | list[int] | None:
    """A setting that names some of the starting model's tokens, in this one's numbers."""
    return ids if (kept := notes_of(model).kept) is None else among(kept.tolist(), ids)


def among(kept: list[int], ids: int | list[int] | None) -> int | list[int] | None:
    if isinstance(ids, list):
        return [kept.index(each) for each in ids if each in kept]
    return kept.index(ids) if ids in kept else None


def in_stored_type(model: nn.Module) -> Any:
    """A copy. Its buffers stay as they are, as in `from_pretrained`."""
    rounded = copied(model)
    for weight in rounded.parameters():
        weight.data = weight.data.to(notes_of(model).stored_type)
    return rounded
