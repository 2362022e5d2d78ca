"""A text model's tokenizer, which a run keeps in stage 0 so that it needs no hub later."""

import tempfile
from pathlib import Path
from typing import Any

from ..errors import import_extra
from .reader import RunFiles
from .records import Signature

_TABLES = {"input_ids": "vocab_size", "token_type_ids": "type_vocab_size"}


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}


def for_model(tokenizer: Any, config: dict[str, Any] | None) -> Any:
    """Note on a tokenizer, as `embedded`, how many values of each input the model has embeddings for."""
    tokenizer.embedded = {name: size for name, key in _TABLES.items() if (size := (config or {}).get(key))}
    return tokenizer


def padding_id(tokenizer: Any) -> int:
    """Padding is masked, so any token will do for one that has no embedding."""
    own = tokenizer.pad_token_id or 0
    return own if own < getattr(tokenizer, "embedded", {}).get("input_ids", own + 1) else 0


def standalone_tokenizer(files: RunFiles, max_length: int) -> bytes | None:
    """For the `tokenizers` library, with the run's prompt, cut-off and padding. None if it cannot do that."""
    tokenizer, taken = load_tokenizer(files), files.run().preprocessing
    if (core := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    if isinstance(taken, Signature) and taken.prompt:
        from tokenizers import normalizers

        wanted = core.encode(f"{taken.prompt}a text").ids
        steps = [normalizers.Prepend(taken.prompt), core.normalizer]
        core.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if taken.pairs or core.encode("a text").ids != wanted:  # A pair's second text gets no prompt.
            return None
    core.enable_truncation(max_length, direction=tokenizer.truncation_side)
    core.enable_padding(pad_id=padding_id(tokenizer), pad_token=tokenizer.pad_token or "")
    return core.to_str().encode()


def load_tokenizer(files: RunFiles) -> Any:
    for name in files.manifest(0).files.keys() - {"model.safetensors"}:
        files.checked(0, name)  # Refuses a damaged one.
    factory = import_extra("transformers", "hf").AutoTokenizer
    tokenizer = factory.from_pretrained(files.stage_path(0), trust_remote_code=False)
    return for_model(tokenizer, files.run().architecture.config)
