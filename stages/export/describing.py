"""Telling `transformers` how a pruned model differs from the stock one: by its config, or by a list."""

import copy
import re
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from infoprune.forward.inputs import Inputs, call, first_tensor
from infoprune.moves.rank import Factored
from infoprune.structure.placeholders import Removed, Unread

from .modeling_pruned import restructure


def as_stock(pruned: Any, whole: Any) -> Any:
    """The stock architecture with fewer whole layers or one narrower width, if the weights fit that.

    The architecture may also raise, for sizes that it does not allow.
    """
    config, state = copy.deepcopy(whole.config), pruned.state_dict()
    before = whole.state_dict()
    if not state.keys() <= before.keys():
        return None
    changes = {
        (old, new)
        for key, tensor in state.items()
        for old, new in zip(before[key].shape, tensor.shape, strict=True)
        if old != new
    }
    for name, value in vars(whole.config).items():
        for new in (new for old, new in changes if type(value) is int and value == old):
            setattr(config, name, new)
    for path, module in whole.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == getattr(whole.config, "num_hidden_layers", 0):
            state, config.num_hidden_layers = _renumbered(state, path)
    stock = type(whole)(config).eval()
    shapes = [{key: each.shape for key, each in side.items()} for side in (state, stock.state_dict())]
    if shapes[0] != shapes[1]:
        return None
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
        "skipped": _outputs_of(whole, skipped, example),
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


def _outputs_of(model: nn.Module, paths: list[str], example: Inputs) -> dict[str, dict[str, Any]]:
    """The arguments for a `Skipped` whose zeros have the form of each module's output."""
    found = {}

    def note(path: str, _module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given, made = first_tensor((args, kwargs)).shape, first_tensor(output).shape
        is_map = len(made) == 4 and made != given and made[1:3] != given[1:3]
        found[path] = {
            "parts": None if isinstance(output, Tensor) else len(output),
            "channels": made[1] if is_map else None,
            "stride": -(-given[2] // made[2]) if is_map else 1,
        }

    with ExitStack() as hooks:
        for path in paths:
            module = model.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(note, path), with_kwargs=True))
        call(model, example)
    return found
