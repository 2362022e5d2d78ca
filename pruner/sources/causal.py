"""Causal language models of `transformers`."""

from typing import Any

import torch

from ..errors import InputError, some
from ..forward.copying import Uninitialised
from ..language.notes import Notes, set_notes
from .form import Form
from .hub_folder import HubFolder
from .request import Built

FACTORY, _SETTINGS = "AutoModelForCausalLM", "generation_config.json"


def from_folder(transformers: Any, folder: HubFolder, config: Any, tokenizer: Any, pretrained: bool) -> Built:
    if getattr(config, "quantization_config", None):
        raise InputError(f"{folder} is quantised already. Give the model that it was made from.")
    stored = {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}
    factory = getattr(transformers, FACTORY)
    if pretrained:
        model, loaded = folder.open(factory, config=config, dtype=torch.float32, output_loading_info=True)
        if lost := sorted(loaded["missing_keys"]):
            raise InputError(
                f"{folder} has no weights for {some(lost)}, which would be random. Save the whole model."
            )
    else:
        model = factory.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if not all(torch.equal(each, each.to(_stored_type(stored)).float()) for each in model.parameters()):
        stored["dtype"] = "float32"  # A config may name the type that the model was trained in.
    settings = {key: value for key, value in model.generation_config.to_diff_dict().items() if key[0] != "_"}
    form = Form(FACTORY, "text", revision=folder.revision, files={_SETTINGS: settings})
    set_notes(model, Notes(_stored_type(stored), tokenizer))
    return Built(model, pretrained, config=stored | form.stored(), output="text", tokenizer=tokenizer)


def from_stored(transformers: Any, config: Any, stored: dict[str, Any]) -> Built:
    """Its weights are whatever the memory held, until a stage's are put in."""
    with Uninitialised():
        model = getattr(transformers, FACTORY).from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    model.generation_config = transformers.GenerationConfig.from_dict(Form.stored_in(stored).files[_SETTINGS])
    set_notes(model, Notes(_stored_type(stored)))
    return Built(model, config=stored, output="text")


def count_parameters(transformers: Any, config: Any) -> int:
    with torch.device("meta"):
        model = getattr(transformers, FACTORY).from_config(config, trust_remote_code=False)
    return sum(each.numel() for each in model.parameters())


def _stored_type(config: dict[str, Any]) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(config.get("dtype")), torch.float32)
