"""A `Config` in its other forms: flags, the stored record, and the name of its folder."""

import hashlib
import json
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .settings import Config, implied


def _flattened(schema: dict[str, Any]) -> dict[str, Any]:
    """A setting's JSON schema, describing one of its values."""
    value = schema.get("anyOf", [schema])[0]
    item = value.get("items", value)
    choices = [item["const"]] if "const" in item else item.get("enum", [])
    return schema | item | {"several": "items" in value, "enum": choices}


FIELDS = {name: _flattened(schema) for name, schema in Config.model_json_schema()["properties"].items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown(value: Any) -> str:
    if value is None:
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)


def is_protected(unit: str, patterns: Iterable[str]) -> bool:
    """Whether `--keep` covers a unit. A block's or group's name covers all the units in it."""
    return any(fnmatchcase(unit, pattern) or fnmatchcase(unit, f"{pattern}.*") for pattern in patterns)


def as_record(config: Config) -> dict[str, Any]:
    """The settings as `run.json` stores them."""
    return json.loads(json.dumps(config.model_dump() | {"stop_after": None, "out": None}))


def as_flags(config: Config) -> list[str]:
    """The `run` flags that give this configuration."""
    defaults = Config().model_dump() | implied(config.model_dump())
    words = []
    for name, value in config.model_dump().items():
        if value == defaults[name]:
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
    return words


def default_folder(config: Config, identity: str = "") -> Path:
    """Named from all that shapes the result, so that the same command finds its run again."""
    shaping = {name: value for name, value in as_record(config).items() if FIELDS[name]["used_by"]}
    changed = {name: value for name, value in shaping.items() if value != as_record(Config())[name]}
    if not config.optimizer:  # A default, too.
        del changed["optimizer"]
    digest = hashlib.sha256((json.dumps(changed, sort_keys=True) + identity).encode()).hexdigest()[:8]
    parts = (config.model or "resnet20", config.data or "digits")
    label = "-".join(re.sub(r"[^\w.]+", "-", Path(part).name).strip("-")[-40:] for part in parts)
    return Path("output", f"{label}-{digest}").resolve()
