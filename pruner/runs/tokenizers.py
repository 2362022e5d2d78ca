"""A text model's tokenizer, which a run keeps in stage 0 so that it needs no hub later."""

import tempfile
from pathlib import Path
from typing import Any

from ..errors import import_extra
from .reader import RunFiles


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}


def standalone_tokenizer(files: RunFiles, max_length: int) -> bytes | None:
    """For the `tokenizers` library, cutting off and padding as the run did. None if it has no such form."""
    tokenizer = load_tokenizer(files)
    if (core := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    core.enable_truncation(max_length, direction=tokenizer.truncation_side)
    core.enable_padding(pad_id=tokenizer.pad_token_id or 0, pad_token=tokenizer.pad_token or "")
    return core.to_str().encode()


def load_tokenizer(files: RunFiles) -> Any:
    for name in files.manifest(0).files.keys() - {"model.safetensors"}:
        files.read(0, name)  # Refuses a damaged one.
    factory = import_extra("transformers", "hf").AutoTokenizer
    return factory.from_pretrained(files.stage_path(0), trust_remote_code=False)
