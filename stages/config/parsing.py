"""From settings as people give them, in flags, TOML or Python, to a checked `Config`."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from infoprune.errors import InputError, suggestion
from infoprune.moves import ALL_MOVES, move_names
from infoprune.runs.reader import RunFiles

from ..data.config import NAMED_DATA
from ..steps.config import TARGETS
from ..text import read_text
from .fields import IN_MEMORY
from .forms import FIELDS, flag
from .grants import granted
from .settings import PRESETS, Config, implied, whole_units_flag

MAX_CONFIG_BYTES = 2**20

_PATHS = ("model", "weights", "teacher", "architecture", "data", "val", "test", "policy", "data_dir", "out")
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "exclusiveMaximum": "below"}
_KINDS = {"integer": "a whole number", "number": "a number", "string": "text", "boolean": "true or false"}


def configured(flags: Mapping[str, Any], file: str | None = None, folder: str | None = None) -> Config:
    """The settings of the run in `folder`, overridden by those of a TOML `file`, and those by `flags`."""
    given = overridden(read_toml(Path(file)) if file else {}, flags)
    if not folder:
        return granted(make_config(given), given)
    stored, goal = RunFiles(folder).run().config, {name: given.get(name) for name in ("speedup", "max_drop")}
    if (
        any(each not in (None, stored.get(name)) for name, each in goal.items())
        and RunFiles(folder).has_ended()
    ):
        stored |= dict.fromkeys([*TARGETS, "max_drop", "stages"])  # A new goal replaces the whole of the old.
    return granted(make_config(overridden(stored, given | {"out": folder})), given)


def make_config(given: Mapping[str, Any]) -> Config:
    """Check settings by name, and fill in what they imply."""
    for name in given:
        if name not in FIELDS:
            raise InputError(f"There is no setting {name!r}.{suggestion(name, FIELDS)}")
    values = {name: _shaped(name, value) for name, value in given.items() if value is not None}
    if len(targets := [flag(name) for name in TARGETS if name in values]) > 1:
        raise InputError(f"Give one target, not {' and '.join(targets)}.")
    try:
        checked = {name: value for name, value in Config.of(values).flat().items() if name in values}
    except ValidationError as error:
        fault = error.errors()[0]
        raise _refusal(str(fault["loc"][0]), fault["input"], "_than" in fault["type"]) from None
    if moves := checked.get("shrink"):
        checked["shrink"] = tuple(
            name for name in move_names() if name in moves or ("all" in moves and name in ALL_MOVES)
        )
    checked |= {name: _absolute(name, checked[name]) for name in _PATHS if name in checked}
    if len(classes := checked.get("classes", ())) == 1:
        lines = read_text(Path(classes[0]), MAX_CONFIG_BYTES).splitlines()
        checked["classes"] = tuple(filter(None, map(str.strip, lines)))
        if len(checked["classes"]) < 2:
            raise InputError(f"--classes {classes[0]} must name at least two classes, one on each line.")
    config = Config.of(implied(checked) | checked)
    _check_conflicts(config)
    return config


def _check_conflicts(config: Config) -> None:
    serving, training, moves = config.serving, config.training, config.search.shrink
    if len(config.source.image_size or ()) > 2:
        raise InputError("--image-size takes one side, or a height and a width.")
    if config.target.remove == 0 and serving.quantize == "none":
        raise InputError(
            "--remove must be above 0, unless --quantize is given: the run would change nothing."
        )
    if (given := whole_units_flag(config.flat())) and moves != ("depth",):
        raise InputError(
            f"{given} deals in whole units, so it cannot go with --shrink {' '.join(moves)}. "
            "Leave one of them out; --speedup, --cut-macs, --cut-params and --max-drop suit every move."
        )
    if config.source.teacher and not training.distill:
        raise InputError(
            "--teacher teaches by distillation, so it cannot go with --no-distill or --preset ped."
        )
    if config.run.minutes and training.epochs is not None:
        raise InputError("Give --minutes or --epochs, not both: the budget sets the epochs.")
    if training.adascale and training.optimizer != "sgd":
        raise InputError("--adascale needs --optimizer sgd: the others size their steps by themselves.")
    if training.adascale and config.run.minutes:
        raise InputError("--adascale finds its number of steps as it goes, so it cannot keep to --minutes.")
    if serving.shift_layers and serving.quantize != "shift":
        raise InputError("--shift-layers needs --quantize shift.")


def overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`. A new target replaces the old one, and a preset the settings it covers."""
    replaced = set(PRESETS.get(changes.get("preset") or "", {}))
    replaced |= set(TARGETS) if any(changes.get(name) is not None for name in TARGETS) else set()
    replaced |= {"epochs", "minutes"} if changes.keys() & {"epochs", "minutes"} else set()
    return {name: value for name, value in base.items() if name not in replaced} | dict(changes)


def _shaped(name: str, value: Any) -> Any:
    """A list where one is wanted, paths as text, and none of what pydantic would let through."""
    items = [value]
    if several := FIELDS[name]["several"]:
        items = list(value) if isinstance(value, (list, tuple)) or len(getattr(value, "shape", ())) else items
        if not items:
            raise InputError(f"{flag(name)} needs at least one value.")
        if name != "keep" and len(items) == 1 and isinstance(items[0], str) and not _is_path(name, items[0]):
            items = re.split("[,x×]" if name == "image_size" else ",", items[0])
    for item in items:
        if (isinstance(item, str) and not item) or (type(item) is bool and FIELDS[name]["type"] != "boolean"):
            raise _refusal(name, item, False)
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    if name.endswith(("_column", "_output")) and type(value) is int:
        return str(value)
    return items if several else items[0]


def _is_path(name: str, value: str) -> bool:
    """A class file's path may hold a comma, and so look like a list of names."""
    path = os.path.expanduser(value)  # noqa: PTH111
    return name == "classes" and (os.path.isfile(path) or path.lower().endswith(".txt"))  # noqa: PTH113


def _refusal(name: str, value: Any, out_of_bounds: bool) -> InputError:
    field = FIELDS[name]
    if out_of_bounds:
        wanted = " and ".join(f"{words} {field[key]}" for key, words in _BOUNDS.items() if key in field)
        return InputError(f"{flag(name)} must be {wanted}, not {value}.")
    wanted = f"one of {', '.join(field['enum'])}" if field["enum"] else _KINDS[field["type"]]
    return InputError(f"{flag(name)} must be {wanted}, not {value!r}.{suggestion(str(value), field['enum'])}")


def _absolute(name: str, value: str) -> str:
    """Paths are stored absolute, so that `resume` works from anywhere. Names stay as they are."""
    if "://" in value and name != "weights":
        raise InputError(f"{flag(name)} takes no URL. Download the files, and give their path.")
    if "://" in value or value == IN_MEMORY:
        return value
    location, colon, factory = value.rpartition(":")
    if name in ("model", "architecture") and colon and location.endswith(".py"):
        return f"{Path(location).expanduser().resolve()}:{factory}"
    if name == "model" and value.startswith("hf:") and Path(value[3:]).expanduser().is_dir():
        return f"hf:{Path(value[3:]).expanduser().resolve()}"
    path = Path(value).expanduser()
    is_name = {
        "model": not (path / "run.json").is_file(),
        "architecture": True,
        "weights": re.fullmatch("[A-Z0-9_]+", value) and not path.exists(),
        "data": value in NAMED_DATA and not (path / "train").is_dir(),
    }.get(name)
    return value if is_name else str(path.resolve())


def read_toml(path: Path) -> dict[str, Any]:
    """Settings from a TOML file. Keys are the flags' names, with dashes or underscores."""
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in single quotes." if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from error
    if not table:
        raise InputError(f"{path} holds no settings. Fill it in, or leave out --config.")
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f"{path}: settings go at the top level, not in a table such as [{key}].")
        if name not in FIELDS or name in settings:
            problem = "is set twice." if name in settings else f"is no setting.{suggestion(name, FIELDS)}"
            raise InputError(f"{path}: {key!r} {problem}")
        settings[name] = value
    return settings
