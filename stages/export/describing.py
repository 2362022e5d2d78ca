"""Telling `transformers` how a pruned model differs from the stock one: by its config, or by a list."""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from infoprune.forward.inputs import Inputs, call, first_tensor, tensors_in
from infoprune.moves.rank import Factored
from infoprune.sources.modeling_pruned import restructure
from infoprune.structure.placeholders import Removed, Unread

_DERIVED = ("stage_names", "out_features", "out_indices")


def as_stock(pruned: Any, whole: Any, size: tuple[int, int] | None) -> Any:
    """Build the stock architecture with fewer whole layers or one narrower width. Raises if none fits.

    `size` is for the config, where a table of positions was resampled.
    """
    # A backbone's stages are worked out again from the number of layers.
    fields = {name: value for name, value in whole.config.to_dict().items() if name not in _DERIVED}
    if size:
        fields["image_size"] = size[0]
        whole = type(whole)(type(whole.config).from_dict(dict(fields)))
    state, before = pruned.state_dict(), whole.state_dict()
    sides = (zip(before[key].shape, tensor.shape, strict=True) for key, tensor in state.items())
    changes = {old: new for pairs in sides for old, new in pairs if old != new}
    fields |= {name: changes.get(value, value) for name, value in fields.items() if type(value) is int}
    for path, module in whole.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == getattr(whole.config, "num_hidden_layers", 0):
            name = whole.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
            state, fields[name] = _renumbered(state, path)
    stock = type(whole)(type(whole.config).from_dict(fields)).eval()
    stock.load_state_dict(state)
    return stock


def _renumbered(state: dict[str, Tensor], path: str) -> tuple[dict[str, Tensor], int]:
    """With no gaps where all of a layer has gone; and the number of layers left."""
    number = re.compile(rf"(?<=^{re.escape(path)}\.)\d+")
    left = sorted({int(found[0]) for key in state if (found := number.search(key))})
    renamed = {number.sub(lambda found: str(left.index(int(found[0]))), key): state[key] for key in state}
    return renamed, len(left)


def pruning_of(pruned: nn.Module, whole: nn.Module, example: Inputs) -> dict[str, Any]:
    """What `modeling_pruned.py` must do to `whole`, which is changed on the way."""
    modules = dict(pruned.named_modules())
    skipped = [path for path, each in modules.items() if isinstance(each, (Removed, Unread))]
    pruning: dict[str, Any] = {
        "skipped": _zeros_for(skipped, _calls(whole, example), _calls(pruned, example)),
        "factored": [path for path, each in modules.items() if isinstance(each, Factored)],
    }
    restructure(whole, pruning)
    own = {key: list(each.shape) for key, each in pruned.state_dict().items()}
    pruning["shapes"] = {
        key: own.get(key) for key, each in whole.state_dict().items() if own.get(key) != list(each.shape)
    }
    pruning["sizes"] = {
        f"{path}.{name}".lstrip("."): new
        for path, module in whole.named_modules()
        for name, old in vars(module).items()
        if path not in skipped and type(old) in (int, tuple) and (new := getattr(modules[path], name)) != old
    }
    return pruning


def _zeros_for(paths: list[str], whole: dict[str, Any], pruned: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments for a `Skipped` whose zeros have the form of each module's output."""
    found = {}
    for path in paths:
        ((given, *others), output), parent = whole[path], path.rpartition(".")[0]
        made = first_tensor(output).shape
        is_map = len(made) == 4 and made != given and made[1:3] != given[1:3]
        # A later cut may have narrowed the stream that the zeros are added to.
        stream = first_tensor(pruned[parent][1]).shape if is_map and parent in pruned else made
        found[path] = {
            "parts": None if isinstance(output, Tensor) else len(output),
            "channels": stream[1] if is_map else None,
            "stride": -(-given[2] // made[2]) if is_map else 1,
            "adds": others == [made] and isinstance(output, Tensor),
        }
    return found


def _calls(model: nn.Module, example: Inputs) -> dict[str, Any]:
    """By path, the shapes of each module's inputs, and its output."""
    found = {}

    def note(path: str, _module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        found[path] = [each.shape for each in tensors_in((args, kwargs))], output

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, path), with_kwargs=True))
        call(model, example)
    return found
