"""A `Config` in its other forms: flags, the stored record, and the name of its folder."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from .settings import COMPONENTS, Config, implied


def _flattened(schema: dict[str, Any]) -> dict[str, Any]:
    """A setting's JSON schema, describing one of its values."""
    value = schema.get("anyOf", [schema])[0]
    item = value.get("items", value)
    choices = [item["const"]] if "const" in item else item.get("enum", [])
    return schema | item | {"several": "items" in value, "enum": choices}


FIELDS = {
    name: _flattened(schema)
    for kind in COMPONENTS
    for name, schema in kind.model_json_schema()["properties"].items()
}
DEFAULTS = Config.of({})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown(value: Any) -> str:
    if value is None:
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)


def as_record(config: Config) -> dict[str, Any]:
    """The settings as `run.json` stores them."""
    return json.loads(json.dumps(config.flat() | {"stop_after": None, "out": None}))


def as_flags(config: Config) -> list[str]:
    """The `run` flags that give this configuration."""
    defaults, words = DEFAULTS.flat() | implied(config.flat()), []
    for name, value in config.flat().items():
        if value != defaults[name]:
            values = () if isinstance(value, bool) else value if isinstance(value, tuple) else (value,)
            words += [flag(f"no_{name}" if value is False else name), *map(str, values)]
    return words


def default_folder(config: Config, identity: str = "") -> Path:
    """Named from all that shapes the result, so that the same command finds its run again."""
    settings, defaults = config.with_secrets(), DEFAULTS.flat()  # Another query may give other weights.
    changed = {
        name: each for name, each in settings.items() if FIELDS[name]["used_by"] and each != defaults[name]
    }
    digest = hashlib.sha256((json.dumps(changed, sort_keys=True) + identity).encode()).hexdigest()[:8]
    parts = (config.source.model or "resnet20", config.dataset.data or "digits")
    label = "-".join(re.sub(r"[^\w.]+", "-", Path(part).name).strip("-")[-40:] for part in parts)
    return Path("output", f"{label}-{digest}").resolve()
