"""What sentence-transformers stores beside the weights of an encoder or a cross-encoder."""

from dataclasses import replace
from typing import Any

from ..errors import InputError
from .form import Form
from .hub_folder import HubFolder

ENCODER_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
# Each mode with its flag, in the order in which flags join them.
POOLINGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
POOLINGS |= {"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean": "weightedmean_tokens"}
POOLINGS |= {"lasttoken": "lasttoken"}
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "Softplus", "Softmax")
_NOT_FOLLOWED = ("do_lower_case", "query_expansion", "_args", "_kwargs")  # Endings of the encoder's settings.


def with_sentence_files(form: Form, folder: HubFolder, config: Any, tokenizer: Any) -> Form:
    """Complete a text model's form as that library would open it. Refuses what cannot be followed."""
    # Offline, a classifier that only transformers has ever opened is still what its config says.
    modules = folder.read("modules.json", must_know=form.gives in ("embedding", "scores")) or []
    files: dict[str, Any] = {"modules.json": modules} if modules else {}
    pooling: dict[str, Any] = {}
    for name in (ENCODER_FILE, _MODEL_FILE) if modules else ():
        files[name] = folder.read(name) or {}
    for module in modules:
        library, kind = module["type"].partition(".")[0], module["type"].rpartition(".")[2]
        if library != "sentence_transformers" or kind not in ("Transformer", "Pooling", "Normalize"):
            raise InputError(
                f"{folder} has a {module['type']} module. Only pooling and normalisation may follow the "
                "encoder. Give any other model as file.py:factory."
            )
        if kind == "Pooling":
            name = f"{module['path']}/config.json"
            pooling = files[name] = folder.read(name)
            form = replace(form, factory="AutoModel", output=None, pooling=_mode(folder, name, pooling))
        form = replace(form, normalise=form.normalise or kind == "Normalize")
    encoder, settings = files.get(ENCODER_FILE, {}), files.get(_MODEL_FILE, {})
    if unknown := [name for name in encoder if encoder[name] and name.endswith(_NOT_FOLLOWED)]:
        raise InputError(f"{folder} sets {unknown[0]} in {ENCODER_FILE}, which is not supported.")
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
    if prompt and not pooling.get("include_prompt", True):
        tokens = tokenizer(prompt)["input_ids"]
        form = replace(form, unpooled=len(tokens) - (tokens[-1] in tokenizer.all_special_ids))
    form = replace(form, prompt=prompt, dimensions=settings.get("truncate_dim"), files=files)
    form = replace(form, similarity=settings.get("similarity_fn_name") or "cosine")
    return form if form.pooling else _with_activation(form, folder, config, settings)


def ranking_prompts(form: Form) -> tuple[str, str]:
    """Give the prompts that an embedder has stored for a query and for a passage, or else its default."""
    stored = form.files.get(_MODEL_FILE, {}).get("prompts") or {}
    query, passage = (
        next(filter(None, map(stored.get, names)), form.prompt)
        for names in (["query"], ["document", "passage", "corpus"])
    )
    skips = any(
        isinstance(each, dict) and not each.get("include_prompt", True) for each in form.files.values()
    )
    if skips and {query, passage} != {form.prompt}:
        raise InputError(
            "The model leaves its prompts out of pooling (include_prompt), which is supported for its "
            "default prompt only. Pass --task match."
        )
    return query, passage


def _mode(folder: HubFolder, file: str, given: dict[str, Any] | None) -> str:
    if given is None:
        raise InputError(f"{folder} lacks {file}, which says how it pools. Copy or download all its files.")
    flagged = [mode for mode, flag in POOLINGS.items() if given.get(f"pooling_mode_{flag}")]
    modes = given.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not POOLINGS.keys() >= {*modes}:
        raise InputError(f"{folder} pools by {'+'.join(modes)}. Supported are {', '.join(POOLINGS)}.")
    return "+".join(modes)


def _with_activation(form: Form, folder: HubFolder, config: Any, settings: dict[str, Any]) -> Form:
    path = (
        settings.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Identity"
    )
    if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise InputError(f"{folder} ends in {path}. Supported are torch.nn's {', '.join(_ACTIVATIONS)}.")
    if name == "Identity":
        return form
    several = "classes" if name == "Softmax" else "labels" if name == "Sigmoid" else "scores"
    return replace(form, activation=name, output="scores" if form.gives == "scores" else several)  # type: ignore[arg-type]
