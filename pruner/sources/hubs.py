"""Models from torchvision, timm and Hugging Face, each with its own preprocessing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import InputError, first_line, import_extra, raise_if_out_of_memory, suggestion
from ..saved.records import Resize
from .base import Built, Request
from .processors import preprocessing_of

_SET_BY_WEIGHTS = ("image_size", "transform_input", "aux_logits")  # Arguments of torchvision's builders.


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(module=models)


def torchvision_weights(name: str, tag: str) -> Any:
    """torchvision's published weights for a tag such as `DEFAULT`, or None."""
    from torchvision import models

    return models.get_model_weights(name).__members__.get(tag) if name in torchvision_names() else None


def from_torchvision(name: str, request: Request, tag: str = "DEFAULT") -> Built:
    from torchvision import models

    weights, options = torchvision_weights(name, tag), dict(request.config or {})
    if request.pretrained:
        with _fetching(f"the weights {tag} of {name}"):
            published = models.get_model(name, weights=weights)
        options = {key: getattr(published, key) for key in _SET_BY_WEIGHTS if hasattr(published, key)}
    quick = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    model = models.get_model(name, num_classes=request.classes or 1000, **options, **quick)
    new_head = request.pretrained and request.classes not in (None, 1000)
    if request.pretrained:
        own, state = model.state_dict(), published.state_dict()
        heads = {key for key in own if new_head and len(own[key].shape) and len(own[key]) == request.classes}
        model.load_state_dict(state | {key: own[key] for key in heads if own[key].shape != state[key].shape})
    recipe = weights.transforms()
    side, edge = recipe.crop_size[0], recipe.resize_size[0]
    preprocessing = {"size": (side, side), "mean": recipe.mean, "std": recipe.std, "crop": side / edge}
    preprocessing |= {"interpolation": recipe.interpolation.value, "resize": Resize((edge, edge), "shortest")}
    return Built(model, request.pretrained, new_head, preprocessing, options or None)


def from_timm(name: str, request: Request) -> Built:
    timm = import_extra("timm", "timm")
    architecture = name.partition(".")[0]
    if ":" not in name and not timm.is_model(architecture):
        raise InputError(f"timm has no model {architecture!r}.{suggestion(architecture, timm.list_models())}")
    with _fetching(f"timm:{name}"):
        # Some of timm's architectures have no published weights.
        pretrained = request.pretrained and (":" in name or timm.get_pretrained_cfg(name).has_weights)
        model = timm.create_model(name, pretrained=pretrained, num_classes=request.classes)
    preprocessing = _timm_preprocessing(timm.data.resolve_model_data_config(model))
    new_head = pretrained and model.num_classes != model.pretrained_cfg.get("num_classes")
    names = model.pretrained_cfg.get("label_names") if pretrained and not new_head else None
    return Built(
        model, pretrained, new_head, preprocessing, classes=names if isinstance(names, list) else None
    )


def _timm_preprocessing(recipe: dict[str, Any]) -> dict[str, Any]:
    (_, height, width), share = recipe["input_size"], recipe["crop_pct"]
    modes: Any = {"squash": "exact", "border": "contain"}
    mode = modes.get(recipe["crop_mode"], "shortest" if height == width else "cover")
    preprocessing = {key: recipe[key] for key in ("mean", "std", "interpolation")}
    preprocessing |= {"size": (height, width), "crop": None if mode == "exact" else share}
    preprocessing |= {"resize": Resize((int(height / share), int(width / share)), mode)}
    return preprocessing


def from_hugging_face(name: str, request: Request) -> Built:
    transformers = import_extra("transformers", "hf")
    factory = transformers.AutoModelForImageClassification
    if request.config is not None:
        config = transformers.CONFIG_MAPPING[request.config["model_type"]].from_dict(dict(request.config))
        return Built(factory.from_config(config, trust_remote_code=False), config=request.config)
    with _fetching(f"hf:{name}"), _quiet(transformers):
        kind = transformers.PretrainedConfig.get_config_dict(name)[0].get("model_type")
    if kind not in transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise InputError(
            f"hf:{name} is of the kind {kind or 'that has no transformers config'}, for which transformers "
            "has no image classifier. Only those are supported."
        )
    with _fetching(f"hf:{name}"), _quiet(transformers):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        own_head = request.classes in (None, config.num_labels) or (config.num_labels, request.classes) == (
            1,
            2,
        )
        if not own_head:
            config.num_labels = request.classes
        if request.pretrained:
            model, loaded = factory.from_pretrained(
                name, config=config, ignore_mismatched_sizes=not own_head, output_loading_info=True
            )
            own_head = own_head and not loaded["missing_keys"]
        else:
            model = factory.from_config(config, trust_remote_code=False)
        preprocessing = _hugging_face_preprocessing(transformers, name, config)

    def rename(state: dict[str, Any]) -> dict[str, Any]:
        with _quiet(transformers):
            converted, loaded = type(model).from_pretrained(
                None, config=config, state_dict=state, ignore_mismatched_sizes=True, output_loading_info=True
            )
        lossy = any(loaded[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys"))
        return state if lossy else converted.state_dict()

    stored = {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}
    names = [str(config.id2label[number]) for number in sorted(config.id2label)]
    named = own_head and len(names) > 1 and names[0] != "LABEL_0"
    new_head = request.pretrained and not own_head
    return Built(model, request.pretrained, new_head, preprocessing, stored, names if named else None, rename)


def _hugging_face_preprocessing(transformers: Any, name: str, config: Any) -> dict[str, Any]:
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
        return _timm_preprocessing(recipe)
    return known | preprocessing_of(processor)


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each hub client has its own family of errors.
        raise_if_out_of_memory(error)
        raise InputError(
            f"Could not load {what} ({first_line(error)}). Check the name and the network connection."
        ) from error


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hide the report on the replaced head, which the run announces in its own words."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
