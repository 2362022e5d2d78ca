"""Models of `transformers`: classifiers and encoders of images or texts, and taggers."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from ..errors import InputError, import_extra
from ..runs.records import Output
from .embedding import POOLINGS, Embedder
from .hubs import timm_preprocessing
from .processors import preprocessing_of
from .request import Built, Request, fetching

_FORM_KEY = "_infoprune"  # In the stored config. Without it, the model is an image classifier.
_POOLING_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}  # In older configs.
_NO_LIMIT = 100_000  # A tokenizer that knows of none says 1e30.


@dataclass(frozen=True)
class Form:
    """What is built on a config."""

    factory: str = "AutoModelForImageClassification"
    pooling: str | None = None  # For an `Embedder`.
    normalise: bool = False

    @classmethod
    def stored_in(cls, config: dict[str, Any]) -> "Form":
        return cls(**config.get(_FORM_KEY, {}))

    @property
    def output(self) -> Output:
        return "embedding" if self.pooling else "tokens" if "Token" in self.factory else "classes"

    def around(self, model: nn.Module) -> nn.Module:
        return Embedder(model, self.pooling, self.normalise) if self.pooling else model


def reads_text(name: str) -> bool:
    """Refuses a model that is neither an image classifier nor a text encoder."""
    transformers = import_extra("transformers", "hf")
    with fetching(f"hf:{name}"), quiet(transformers):
        config = transformers.PretrainedConfig.get_config_dict(name)[0]
    kind, known = config.get("model_type"), transformers.models.auto.modeling_auto
    if "pruning" in config:
        raise InputError(
            f"hf:{name} is an export with its own code. Give its run's folder as --model instead."
        )
    if kind in known.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return False
    is_encoder = kind in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    if (
        config.get("is_encoder_decoder")
        or kind in known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        or (kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder)
    ):
        raise InputError(f"hf:{name} is a generative model ({kind}), and those are not supported.")
    if not is_encoder or kind not in known.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise InputError(
            f"hf:{name} is of the kind {kind or 'that has no transformers config'}, which is neither an "
            "image classifier nor a text encoder. Only those are supported."
        )
    return True


def from_hugging_face(name: str, request: Request) -> Built:
    transformers = import_extra("transformers", "hf")
    if request.config is not None:
        form, fields = Form.stored_in(request.config), dict(request.config)
        fields.pop(_FORM_KEY, None)
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        model = getattr(transformers, form.factory).from_config(config, trust_remote_code=False)
        return Built(form.around(model), config=request.config, output=form.output)
    is_text = reads_text(name)
    with fetching(f"hf:{name}"), quiet(transformers):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "use_cache", False):
        config.use_cache = False
    form = _form(transformers, name, config, is_text, request.classes is not None)
    with fetching(f"hf:{name}"), quiet(transformers):
        built = _built(transformers, name, config, form, request)
        if not is_text:
            return replace(built, preprocessing=_image_preprocessing(transformers, name, config))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        own = _json_file(transformers, name, "sentence_bert_config.json") if form.pooling else None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"hf:{name} has no tokenizer. Save it there with tokenizer.save_pretrained.")
    if own and own.get("do_lower_case"):
        raise InputError(f"hf:{name} lowers the case of texts outside its tokenizer, which is not supported.")
    # RoBERTa's positions start at 2, which only its tokenizer's limit allows for.
    positions = getattr(config, "max_position_embeddings", 512) - 2 * (tokenizer.model_max_length > _NO_LIMIT)
    tokenizer.model_max_length = min(
        positions, (own or {}).get("max_seq_length") or tokenizer.model_max_length
    )
    return replace(built, tokenizer=tokenizer)


def _form(transformers: Any, name: str, config: Any, is_text: bool, has_labels: bool) -> Form:
    """Labels ask for a classifier. Without them, the model stays what it was saved as."""
    head = (config.architectures or [""])[0].partition("For")[2]
    if not is_text:
        return Form() if has_labels or "Classification" in head else Form("AutoModel", "own")
    if not has_labels and config.problem_type in ("multi_label_classification", "regression"):
        raise InputError(
            f"hf:{name} is for {config.problem_type}; only one class for each text is supported."
        )
    if has_labels or head == "SequenceClassification":
        return Form("AutoModelForSequenceClassification")
    if head == "TokenClassification":
        return Form("AutoModelForTokenClassification")
    if head not in ("", "MaskedLM", "PreTraining"):
        raise InputError(f"hf:{name} has a head for {head}; classifiers, taggers and encoders are supported.")
    return _sentence_form(transformers, name)


def _sentence_form(transformers: Any, name: str) -> Form:
    """As sentence-transformers would open it: by its list of modules, or else with the mean of the tokens."""
    form = Form("AutoModel", "mean")
    for module in _json_file(transformers, name, "modules.json") or ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            given = _json_file(transformers, name, f"{module['path']}/config.json") or {}
            flags = [key[13:] for key in given if key.startswith("pooling_mode_") and given[key]]
            mode = given.get("pooling_mode") or "+".join(_POOLING_FLAGS.get(each, each) for each in flags)
            if mode not in POOLINGS:
                raise InputError(f"hf:{name} pools by {mode!r}. Supported are {', '.join(POOLINGS)}.")
            form = replace(form, pooling=mode)
        elif kind == "Normalize":
            form = replace(form, normalise=True)
        elif kind != "Transformer":
            raise InputError(f"hf:{name} has a {kind} module. Only pooling and normalisation may follow.")
    return form


def _json_file(transformers: Any, name: str, file: str) -> Any:
    with fetching(f"{file} of hf:{name}"):
        if path := transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            with open(path, "rb") as opened:  # noqa: PTH123
                return json.load(opened)
    return None


def _built(transformers: Any, name: str, config: Any, form: Form, request: Request) -> Built:
    factory = getattr(transformers, form.factory)
    own_head = request.classes in (None, config.num_labels) or (config.num_labels, request.classes) == (1, 2)
    if not own_head:
        config.num_labels = request.classes
    if request.pretrained:
        model, loaded = factory.from_pretrained(
            name, config=config, ignore_mismatched_sizes=not own_head, output_loading_info=True
        )
        # An encoder may lack BERT's pooler, which an embedding does not use.
        missing = [
            key for key in loaded["missing_keys"] if form.pooling in (None, "own") or "pooler" not in key
        ]
        own_head = own_head and not missing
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
    names = [str(config.id2label[number]) for number in sorted(config.id2label)]
    named = own_head and len(names) > 1 and names[0] != "LABEL_0" and not form.pooling
    return Built(
        form.around(model),
        request.pretrained,
        new_head=request.pretrained and not own_head,
        config=stored | {_FORM_KEY: asdict(form)},
        classes=names if named else None,
        rename=rename,
        output=form.output,
    )


def _image_preprocessing(transformers: Any, name: str, config: Any) -> dict[str, Any]:
    side = getattr(config, "image_size", None)
    known = {"size": (side, side)} if isinstance(side, int) else {}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        warnings.warn(
            f"hf:{name} has no image processor. Check --mean and --std against its training.", stacklevel=1
        )
        return known
    if recipe := getattr(processor, "data_config", None):  # A timm model that transformers wraps.
        return timm_preprocessing(recipe)
    return known | preprocessing_of(processor)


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
