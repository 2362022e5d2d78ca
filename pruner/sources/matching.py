"""Which of a checkpoint's tensors are a model's weights."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass

from torch import nn

from ..errors import InputError, some
from .weights import State

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_USUAL_PLACES = ("state_dict", "model", "net", "model_state_dict", "model_state")  # The first is preferred.
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|teacher|shadow|avg)", re.IGNORECASE)
_FOR_TRAINING = re.compile("aux|loss|criterion|metric|optim|discriminator", re.IGNORECASE)
_CALIBRATION = re.compile(r"(?<![a-z])(mean|std|temperature|temp|scale|bias|offset)$")
_COUNTER = "num_batches_tracked"
_BOOKKEEPING = (_COUNTER, "total_ops", "total_params", "attn_mask", "relative_coords_table")


@dataclass(frozen=True)
class Match:
    prefix: str
    found: State  # Under the model's own keys, whatever their shapes.
    missing: list[str]
    misshapen: list[str]
    beside: State  # Under the same prefix, which is left off.

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.misshapen)


def matches(state: State, model: nn.Module) -> list[Match]:
    """One for each prefix under which some of the model's keys stand, the best first."""
    wanted = model.state_dict()
    ways = [({key: key for key in state}, {key: key for key in wanted})]
    plain = [{_WRAPPERS.sub("", key): key for key in keys} for keys in (state, wanted)]
    if len(plain[0]) == len(state) and len(plain[1]) == len(wanted):
        ways.append((plain[0], plain[1]))
    for theirs, ours in ways:
        votes = Counter(key[:cut] for key in theirs for cut in _cuts(key) if key[cut:] in ours)
        found = [
            _match(state, wanted, theirs, ours, prefix) for prefix, _ in votes.most_common(16) or [("", 0)]
        ]
        found.sort(key=_preference)
        if not found[0].faults:
            break
    return found


def _cuts(key: str) -> list[int]:
    return [0, *(each.end() for each in re.finditer("[._/]", key))]


def _match(state: State, wanted: State, theirs: dict[str, str], ours: dict[str, str], prefix: str) -> Match:
    below = {key[len(prefix) :]: state[theirs[key]] for key in theirs if key.startswith(prefix)}
    found = {ours[key]: value for key, value in below.items() if key in ours}
    return Match(
        prefix,
        found,
        [key for key in wanted if key not in found and not key.endswith(_COUNTER)],
        [key for key in found if found[key].shape != wanted[key].shape and not key.endswith(_COUNTER)],
        {key: value for key, value in below.items() if key not in ours},
    )


def _preference(match: Match) -> tuple[int, bool, int]:
    place = match.prefix.partition(".")[0] or _USUAL_PLACES[0]
    return match.faults, bool(_AVERAGED.search(match.prefix)), (*_USUAL_PLACES, place).index(place)


def load_weights(
    model: nn.Module, state: State, origin: object, strict: bool = False, is_known: bool = False
) -> None:
    """Load every weight of the model. Unless `strict`, tensors that cannot be part of it may be there too.

    If the result `is_known`, as to a run that has its fingerprint, nothing else in the file is a doubt.
    """
    best, *others = matches(state, model)
    copies = [each for each in others if not each.faults]
    taken = {id(value) for each in (best, *copies) for value in each.found.values()}
    left = {key: value for key, value in state.items() if id(value) not in taken}
    problems = {
        "missing": best.missing,
        "unexpected": list(left) if strict else [] if is_known else _layers_among(left, best, model),
        "of another shape": best.misshapen,
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys)
        raise InputError(
            f"{origin} holds weights of another architecture ({listed}). Give the model that they are for, "
            "as file.py:factory if it is your own, or save only this model's state_dict."
        )
    if copies := [each for each in copies if not _same(each, best)]:
        names = [each.prefix.rstrip("._/") or "the top level" for each in (best, *copies)]
        if _preference(copies[0]) == _preference(best) and not is_known:
            raise InputError(f"{origin} holds several sets of weights: {some(names)}. Save only one of them.")
        warnings.warn(
            f"{origin} holds several sets of weights. Taken: {names[0]}. Left: {some(names[1:])}.",
            stacklevel=2,
        )
    root = best.prefix.partition(".")[0]
    if named := [key for key in left if key.startswith(root) and not _AVERAGED.search(key)]:
        warnings.warn(f"{origin} also holds {some(named)}, which the model has no place for.", stacklevel=2)
    own = model.state_dict()
    model.load_state_dict(own | {key: value.reshape(own[key].shape) for key, value in best.found.items()})


def _same(one: Match, other: Match) -> bool:
    return all(value.equal(other.found.get(key, value)) for key, value in one.found.items())


def _layers_among(left: State, match: Match, model: nn.Module) -> list[str]:
    """Those that would extend a part of the model, or be a layer, normalisation or calibration around it."""

    def family(key: str) -> str:
        return re.sub(r"\d+", "", _WRAPPERS.sub("", key).partition(".")[0])

    def is_layer(key: str) -> bool:
        is_weight = key.endswith("weight") and left[key].ndim > 1
        return (is_weight or bool(_CALIBRATION.search(key))) and not (
            _FOR_TRAINING.search(key) or _AVERAGED.search(key)
        )

    families, buffers = {family(key) for key in model.state_dict()}, dict(model.named_buffers())
    beside = {id(value): key for key, value in match.beside.items()}
    return [
        key
        for key, value in left.items()
        if value.is_floating_point() and not key.endswith(_BOOKKEEPING)
        if (own := beside.get(id(value), "")) not in buffers and (family(own) in families or is_layer(key))
    ]
