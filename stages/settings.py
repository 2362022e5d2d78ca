"""Checking settings, and turning them into and out of flags, TOML and JSON."""

import codecs
import hashlib
import json
import math
import operator
import os
import re
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from infoprune.errors import InputError, suggestion

from .config import PRESETS, Config, TargetSettings

FIELDS = {field.name: field for field in fields(Config)}
TARGETS = [field.name for field in fields(TargetSettings)]
NAMED_DATA = ("digits", "cifar10", "cifar100", "svhn", "mnist", "fashion-mnist")
IN_MEMORY = "<in memory>"  # Stored in place of a model or data that was passed as an object.
MAX_CONFIG_BYTES = 2**20

_PATHS = ("model", "weights", "architecture", "data", "val", "test", "policy", "data_dir", "out")
_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_protected(unit: str, patterns: Iterable[str]) -> bool:
    """Whether `--keep` covers a unit. A block's or group's name covers all the units in it."""
    return any(fnmatchcase(unit, pattern) or fnmatchcase(unit, f"{pattern}.*") for pattern in patterns)


def kind_of(name: str) -> tuple[type, bool]:
    """A setting's element type, and whether it takes several values."""
    kind: Any = FIELDS[name].type
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    return (typing.get_args(kind)[0], True) if typing.get_origin(kind) is tuple else (kind, False)


def make_config(given: Mapping[str, Any]) -> Config:
    for name in given:
        if name not in FIELDS:
            raise InputError(f"There is no setting {name!r}.{suggestion(name, FIELDS)}")
    values = {name: _checked(name, value) for name, value in given.items() if value is not None}
    if len(targets := [flag(name) for name in TARGETS if name in values]) > 1:
        raise InputError(f"Give one target, not {' and '.join(targets)}.")
    if len(values.get("image_size", ())) > 2:
        raise InputError("--image-size takes one side, or a height and a width.")
    for name in _PATHS:
        if values.get(name, IN_MEMORY) != IN_MEMORY:
            values[name] = _absolute(name, values[name])
    if len(classes := values.get("classes", ())) == 1:
        values["classes"] = tuple(filter(None, map(str.strip, _read_text(Path(classes[0])).splitlines())))
    return Config(**(PRESETS.get(values.get("preset", ""), {}) | values))


def overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`. A new target replaces the old one, and a preset the settings it covers."""
    replaced = set(PRESETS.get(changes.get("preset") or "", {}))
    replaced |= set(TARGETS) if any(changes.get(name) is not None for name in TARGETS) else set()
    return {name: value for name, value in base.items() if name not in replaced} | dict(changes)


def _checked(name: str, value: Any) -> Any:
    kind, several = kind_of(name)
    if not several:
        return _checked_item(name, kind, value)
    items = list(value) if isinstance(value, (list, tuple)) or len(getattr(value, "shape", ())) else [value]
    if not items:
        raise InputError(f"{flag(name)} needs at least one value.")
    if name != "keep" and all(isinstance(item, str) for item in items) and len(items) == 1:
        items = re.split("[,x×]" if name == "image_size" else ",", items[0])
    return tuple(_checked_item(name, kind, item) for item in items)


def _checked_item(name: str, kind: Any, value: Any) -> Any:
    rules = FIELDS[name].metadata
    try:
        if kind is str and isinstance(value, (str, os.PathLike)):
            value = os.fspath(value)
        elif kind in (int, float) and type(value) is not bool:
            if not math.isfinite(float(value)) or float(kind(value)) != float(value):
                raise ValueError
            value = kind(value)
        if type(value) is not kind or value == "":
            raise ValueError
    except (TypeError, ValueError):
        raise InputError(f"{flag(name)} must be {_KINDS[kind]}, not {value!r}.") from None
    if value not in (choices := rules.get("choices", [value])):
        raise InputError(
            f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.{suggestion(value, choices)}"
        )
    bounds = {rule: rules[rule] for rule in _BOUNDS if rule in rules}
    if not all(_BOUNDS[rule][0](value, bound) for rule, bound in bounds.items()):
        wanted = " and ".join(f"{_BOUNDS[rule][1]} {bound}" for rule, bound in bounds.items())
        raise InputError(f"{flag(name)} must be {wanted}, not {value}.")
    return value


def _absolute(name: str, value: str) -> str:
    """Paths are stored absolute, so that `resume` works from anywhere. Names stay as they are."""
    location, colon, factory = value.rpartition(":")
    if name in ("model", "architecture") and colon and location.endswith(".py"):
        return f"{Path(location).expanduser().resolve()}:{factory}"
    if name == "model" and value.startswith("hf:") and Path(value[3:]).is_dir():
        return f"hf:{Path(value[3:]).resolve()}"
    path = Path(value).expanduser()
    is_name = {
        "model": not (path / "run.json").is_file(),
        "architecture": True,
        "weights": "://" in value or (re.fullmatch("[A-Z0-9_]+", value) and not path.exists()),
        "data": value in NAMED_DATA and not (path / "train").is_dir(),
    }.get(name)
    return value if is_name else str(path.resolve())


def read_toml(path: Path) -> dict[str, Any]:
    """Settings from a TOML file. Keys are the flags' names, with dashes or underscores."""
    text = _read_text(path)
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


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a file of settings.")
    content = path.read_bytes()
    try:
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def as_record(config: Config) -> dict[str, Any]:
    """The settings as `run.json` stores them."""
    return json.loads(json.dumps(asdict(config) | {"stop_after": None, "out": None}))


def as_flags(config: Config) -> list[str]:
    """The `run` flags that give this configuration."""
    defaults = asdict(Config()) | PRESETS.get(config.preset or "", {})
    words = []
    for name, value in asdict(config).items():
        if value == defaults[name]:
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
    return words


def default_folder(config: Config, identity: str = "") -> Path:
    """Named from all that shapes the result, so that the same command finds its run again."""
    shaping = {name: value for name, value in as_record(config).items() if FIELDS[name].metadata["used_by"]}
    changed = {name: value for name, value in shaping.items() if value != as_record(Config())[name]}
    digest = hashlib.sha256((json.dumps(changed, sort_keys=True) + identity).encode()).hexdigest()[:8]
    parts = (config.model or "resnet20", config.data or "digits")
    label = "-".join(re.sub(r"[^\w.]+", "-", Path(part).name).strip("-")[-40:] for part in parts)
    return Path("output", f"{label}-{digest}").resolve()
