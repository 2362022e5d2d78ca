"""A causal model as a GGUF file or a `transformers` folder. Each is checked before it is kept."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

import infoprune
from infoprune.backends.backend import Backend
from infoprune.errors import RunError, import_extra
from infoprune.forward.modes import measuring
from infoprune.forward.outputs import agree, relative_error
from infoprune.language.building import as_stock, in_stored_type, skipping
from infoprune.language.head import trial_ids
from infoprune.language.notes import notes_of
from infoprune.language.vocabulary import tokenizer_of
from infoprune.sources.causal import FACTORY
from infoprune.sources.hugging_face import quiet

from ..export.companions import write_json
from ..export.hf_folder import MARK, explaining_failure, model_class, replace_export, with_own_code

_TRYING = "The 12,345 naïve cats  didn't pay $6.50!\n\nx_1 = f(a);\t東京 🙂 It's 2026."
_LIKELIEST = 5
# In nats. A file of 16 bits is good to a few hundredths, and a wrong layout is off by more.
_MOST_ERROR = 0.25


def checked_gguf(model: Any, backend: Backend) -> tuple[Any, float]:
    """Return the file, and how far llama.cpp's log-probabilities are from PyTorch's."""
    file = backend.export(model, None, {})
    served: Any = backend.open(file, None)
    ids = tokenizer_of(model)(_TRYING)["input_ids"]
    if served.tokens(_TRYING) != ids:
        raise RunError(
            "llama.cpp splits texts otherwise than this model's tokenizer, so no GGUF file is kept."
        )
    ids = ids[: model.config.max_position_embeddings - 2]
    with measuring(model):
        logs = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, -1].log_softmax(0)
    error = max(abs(own - float(logs[token])) for token, own in served.likeliest(ids, _LIKELIEST).items())
    if not error <= _MOST_ERROR:
        raise RunError(f"In llama.cpp, the model is off by {error:.2g} nats, so no GGUF file is kept.")
    return file, error


def export_causal_folder(model: Any, target: Path) -> tuple[float, bool]:
    """In the type that the starting model was stored in. Returns the error, and if the folder holds code."""
    with (
        tempfile.TemporaryDirectory() as name,
        quiet(import_extra("transformers", "hf")),
        explaining_failure(),
    ):
        found = _write_folder(model, Path(name))
        replace_export(target, Path(name))
    return found


@torch.no_grad()
def _write_folder(model: Any, folder: Path) -> tuple[float, bool]:
    stock = as_stock(model)
    notes, ids = notes_of(stock), trial_ids(model)
    stock.config.update({MARK: infoprune.__version__})
    # Older names for the weights are renamed again only for a stock class.
    in_stored_type(stock).save_pretrained(folder, save_original_format=not notes.skipped)
    tokenizer_of(model).save_pretrained(folder)
    if notes.skipped:
        own = with_own_code(folder, stock, FACTORY) | {"pruning": skipping(stock, notes.skipped)}
        write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | own)
    with model_class(folder, type(stock), bool(notes.skipped)) as kind:
        opened, loaded = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    logits = [each(input_ids=ids).logits for each in (opened, model)]
    if loaded["missing_keys"] or loaded["unexpected_keys"] or not agree(*logits):
        raise RunError("The hf export differs from the PyTorch model, so it was not kept.")
    return relative_error(*logits), bool(notes.skipped)
