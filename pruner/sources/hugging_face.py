"""Models of `transformers`: classifiers, scorers and encoders of images or texts, taggers, and generators."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from ..errors import InputError, import_extra, some
from ..runs.records import Output
from . import causal
from .form import Form
from .hub_folder import HubFolder
from .hubs import timm_preprocessing
from .processors import preprocessing_of
from .request import Built, Request, check_takes_labels, fetching
from .sentence_files import ENCODER_FILE, with_sentence_files

_BASE_HEADS = ("", "MaskedLM", "PreTraining", "MaskedImageModeling")
_NO_CURE_BUT_CODE = "infoprune runs no code from a hub. Give the model as file.py:factory."


def reads_text(name: str) -> bool:
    """Tell a text encoder from an image model, and refuse any other."""
    transformers = import_extra("transformers", "hf")
    return _reads_text(transformers, HubFolder.pinned(name))


def generates(name: str) -> bool:
    """Whether it is a causal language model."""
    transformers, folder = import_extra("transformers", "hf"), HubFolder.pinned(name)
    return _generates(transformers, _config_of(transformers, folder))


def causal_size(name: str) -> tuple[int, dict[str, Any]]:
    """The parameters, counted from the config alone; and that config."""
    transformers, folder = import_extra("transformers", "hf"), HubFolder.pinned(name)
    if not (_reads_text(transformers, folder) and generates(name)):
        raise InputError(f"{folder} is no causal language model, which --task generate needs.")
    with fetching(str(folder)), quiet(transformers):
        config = folder.open(transformers.AutoConfig)
        return causal.count_parameters(transformers, config), config.to_dict()


def _config_of(transformers: Any, folder: HubFolder) -> dict[str, Any]:
    with fetching(str(folder)), quiet(transformers):
        return transformers.PretrainedConfig.get_config_dict(folder.name, revision=folder.revision)[0]


def _generates(transformers: Any, config: dict[str, Any]) -> bool:
    kind, known = config.get("model_type"), transformers.models.auto.modeling_auto
    own = known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    others = known.MODEL_FOR_MASKED_LM_MAPPING_NAMES, known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    is_plain = not (
        "text_config" in config or config.get("is_encoder_decoder") or any(kind in n for n in others)
    )
    return bool(own) and is_plain and own in (config.get("architectures") or [own])


def saved_as(name: str) -> str | None:
    """Name the `Output` that the model's files declare. "one" is a single output that may be a logit."""
    transformers, folder = import_extra("transformers", "hf"), HubFolder.pinned(name)
    with fetching(str(folder)), quiet(transformers):
        config = folder.open(transformers.AutoConfig)
    if any(each["type"].endswith("Pooling") for each in folder.read("modules.json", must_know=False) or ()):
        return "embedding"
    output = _output_of(config)
    return "one" if output == "scores" and config.problem_type != "regression" else output


def _reads_text(transformers: Any, folder: HubFolder) -> bool:
    config = _config_of(transformers, folder)
    kind, known = config.get("model_type"), transformers.models.auto.modeling_auto
    if "pruning" in config:
        raise InputError(
            f"{folder} is an export with its own code. Give its run's folder as --model instead."
        )
    _check_is_stock(folder, "config.json")
    if own := [name for name in config.get("architectures") or () if name not in dir(transformers)]:
        raise InputError(f"{folder} is a {own[0]}, whose code transformers lacks. {_NO_CURE_BUT_CODE}")
    if kind in known.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return False
    if _generates(transformers, config):
        return True
    is_encoder = kind in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    if (
        config.get("is_encoder_decoder")
        or kind in known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        or (kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder)
    ):
        raise InputError(
            f"{folder} is a generative model ({kind}), but no plain causal one with its own head, such as "
            "LlamaForCausalLM. Only those are supported."
        )
    if not is_encoder or kind not in known.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise InputError(
            f"{folder} is of the kind {kind or 'that has no transformers config'}, which is neither an "
            "image classifier nor a text encoder. Only those are supported."
        )
    return True


def _check_is_stock(folder: HubFolder, file: str) -> None:
    if (folder.read(file, must_know=False) or {}).get("auto_map"):
        raise InputError(f"{folder} has its own code (auto_map in {file}). {_NO_CURE_BUT_CODE}")


def from_hugging_face(name: str, request: Request) -> Built:
    transformers = import_extra("transformers", "hf")
    if request.config is not None:
        form = Form.stored_in(request.config)
        fields = {key: value for key, value in request.config.items() if key not in form.stored()}
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        if form.factory == causal.FACTORY:
            return causal.from_stored(transformers, config, request.config)
        model = getattr(transformers, form.factory).from_config(config, trust_remote_code=False)
        return Built(form.around(model), config=request.config, output=form.gives)
    # A run that has begun keeps its form, and with that its revision.
    begun = Form.stored_in(request.begun) if request.begun else None
    folder = HubFolder(name, begun.revision) if begun and begun.revision else HubFolder.pinned(name)
    is_text = _reads_text(transformers, folder)
    _check_is_stock(folder, "tokenizer_config.json" if is_text else "preprocessor_config.json")
    with fetching(str(folder)), quiet(transformers):
        config = folder.open(transformers.AutoConfig)
        if getattr(config, "use_cache", False):
            config.use_cache = False
        tokenizer = folder.open(transformers.AutoTokenizer) if is_text else None
        if tokenizer is not None and len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{folder} has no tokenizer. Save it there with tokenizer.save_pretrained.")
        if _generates(transformers, _config_of(transformers, folder)):
            return causal.from_folder(transformers, folder, config, tokenizer, request.pretrained)
        form = begun or _form(folder, config, tokenizer, request)
        built = _built(transformers, folder, config, form, request)
        if tokenizer is None:
            return _with_preprocessing(built, transformers, folder, config)
    stated = form.files.get(ENCODER_FILE, {}).get("max_seq_length") or tokenizer.model_max_length
    tokenizer.model_max_length = min(stated, _positions(built.model, config))
    return replace(built, tokenizer=tokenizer)


def _head_of(config: Any) -> str:
    """What the saved architecture is for, such as `MaskedLM`; nothing for a bare encoder."""
    if config.model_type == "timm_wrapper" and not config.architectures:
        return "ImageClassification" if config.num_labels else ""
    found = re.fullmatch(r".+For([A-Z]\w*)", (config.architectures or [""])[0])
    return found[1] if found else ""


def _output_of(config: Any) -> Output | None:
    """What the saved head gives; None if there is none."""
    if "Classification" not in (head := _head_of(config)):
        return None
    if head == "TokenClassification":
        return "tokens"
    if config.num_labels == 1 or config.problem_type == "regression":
        return "scores"
    return "labels" if "multi_label" in str(config.problem_type) else "classes"


def _may_give(config: Any, output: Output) -> bool:
    """Many heads for several labels or scores are saved with no word of that."""
    saved = _output_of(config)
    return saved == output or (saved == "classes" and not config.problem_type and output != "tokens")


def _keeps_head(config: Any, request: Request) -> bool:
    if request.classes and request.output != "classes":
        return request.classes == config.num_labels and _may_give(config, request.output)
    return request.classes in (None, config.num_labels) or (config.num_labels, request.classes) == (1, 2)


def _form(folder: HubFolder, config: Any, tokenizer: Any, request: Request) -> Form:
    """Labels ask for a head that gives their like. Without them, the model stays what it was saved as."""
    head, saved, is_text, classes = (
        _head_of(config),
        _output_of(config),
        tokenizer is not None,
        request.classes,
    )
    classifier = Form(f"AutoModelFor{'Sequence' if is_text else 'Image'}Classification")

    def giving(output: Output) -> Form:
        if output == "tokens":
            return Form("AutoModelForTokenClassification")
        return replace(classifier, output=None if output == "classes" else output)

    if classes and request.output != "classes":
        form = giving(request.output)
        if is_text and _keeps_head(config, request):
            form = own if not (own := with_sentence_files(form, folder, config, tokenizer)).pooling else form
        return replace(form, revision=folder.revision)
    form = giving(saved) if saved else Form("AutoModel", pooling="mean" if is_text else "own")
    if not classes and form.pooling and head not in _BASE_HEADS:
        raise InputError(f"{folder} has a head for {head}; classifiers, taggers and encoders are supported.")
    if classes and not ((config.num_labels, classes) == (1, 2) and config.problem_type != "regression"):
        check_takes_labels(str(folder), form.gives)
    if classes and (form.pooling or not _keeps_head(config, request)):
        form = classifier
    elif is_text:
        form = with_sentence_files(classifier if classes else form, folder, config, tokenizer)
    if classes:  # The task reads the logits.
        form = Form(classifier.factory, prompt=form.prompt, files={} if form.pooling else form.files)
    return replace(form, revision=folder.revision)


def _built(transformers: Any, folder: HubFolder, config: Any, form: Form, request: Request) -> Built:
    factory, own_head = getattr(transformers, form.factory), _keeps_head(config, request)
    names = [str(config.id2label[number]) for number in sorted(config.id2label)]
    suits = _may_give(config, request.output)
    if not own_head or (request.classes and not _output_of(config)):
        config.problem_type = None
    if not own_head:
        config.num_labels = request.classes
    if request.pretrained:
        model, loaded = folder.open(
            factory, config=config, ignore_mismatched_sizes=True, output_loading_info=True
        )
        own_head = not _lacks_head(folder, model, form, loaded, own_head) and own_head
    else:
        model = factory.from_config(config, trust_remote_code=False)

    def rename(state: dict[str, Any]) -> dict[str, Any]:
        with quiet(transformers):
            converted, loaded = type(model).from_pretrained(
                None, config=config, state_dict=state, ignore_mismatched_sizes=True, output_loading_info=True
            )
        lossy = any(loaded[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys"))
        return state if lossy else form.around(converted).state_dict()

    stored = {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}
    named = own_head and len(names) > 1 and names[0] != "LABEL_0" and not form.pooling
    return Built(
        form.around(model),
        request.pretrained,
        new_head=request.pretrained and not own_head,
        config=stored | form.stored(),
        classes=names if named else None,
        rename=rename,
        output=form.gives,
        hub_classes=names if suits else None,
    )


def _lacks_head(folder: HubFolder, model: Any, form: Form, loaded: dict[str, Any], fits: bool) -> bool:
    """Whether the file has no weights for the head. Any other gap is refused, since it would be random."""
    misshapen = {each if isinstance(each, str) else each[0] for each in loaded["mismatched_keys"]}
    gaps, base = {*loaded["missing_keys"], *misshapen}, f"{model.base_model_prefix}."
    keys = dict(model.named_parameters())
    head = {key for key in keys if not form.pooling and not key.startswith(base)}
    if model.config.model_type == "timm_wrapper":  # Its head is inside its base.
        head = {key for key in gaps & keys.keys() if len(keys[key]) == model.config.num_labels}
    # BERT's pooler serves only a classifier's head.
    pooler = {key for key in keys if "pooler" in key and form.pooling != "own"}
    saved = _output_of(model.config)
    if (
        not saved
        or (saved == "tokens") != (form.gives == "tokens")
        or form.pooling
        or head <= gaps - misshapen
    ):
        allowed = head | pooler
    else:
        allowed = set() if fits else head & misshapen
    if lost := sorted(gaps - allowed):
        raise InputError(
            f"{folder} has no weights of the right shape for {some(lost)}, which would be random. Save the "
            "whole model again, with its own config."
        )
    return bool(gaps) and not form.pooling


def _positions(model: nn.Module, config: Any) -> int:
    """The longest text that the model takes. RoBERTa and its kin count on from their padding's number."""
    tables = (each for path, each in model.named_modules() if path.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return getattr(config, "max_position_embeddings", 512) - (0 if padding is None else padding + 1)


def _with_preprocessing(built: Built, transformers: Any, folder: HubFolder, config: Any) -> Built:
    side, processor = getattr(config, "image_size", None), None
    known = {"size": (side, side)} if isinstance(side, int) else {}
    with suppress(OSError):
        processor = folder.open(transformers.AutoImageProcessor)
    if processor is None:
        return replace(built, preprocessing=known, unknown_input=f"{folder} has no image processor")
    recipe = getattr(processor, "data_config", None)  # Of a timm model that transformers wraps.
    if declared := timm_preprocessing(recipe) if recipe else preprocessing_of(processor):
        return replace(built, preprocessing=known | declared)
    reason = f"{type(processor).__name__} of {folder} makes pixels that no resize and crop of ours gives"
    return replace(built, preprocessing=known, unknown_input=reason)


def without_hub_kernels(model: nn.Module) -> nn.Module:
    """On a GPU, transformers would download kernels that can be neither recorded nor exported."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if type(module).__module__.startswith("transformers.") and getattr(module, "use_kernels", False):
            module.use_kernels = False
    return model


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    """Hide progress bars, and the report on a replaced head, which the run announces in its own words."""
    logging = transformers.utils.logging
    before, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(before)
        if had_bars:
            logging.enable_progress_bar()
