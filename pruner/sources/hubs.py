"""Models from torchvision, timm and Hugging Face, each with its own preprocessing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import InputError, first_line, import_extra, suggestion
from .base import Built, Request


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(module=models)


def torchvision_weights(name: str, tag: str) -> Any:
    """torchvision's published weights for a tag such as `DEFAULT`, or None."""
    from torchvision import models

    return models.get_model_weights(name).__members__.get(tag) if name in torchvision_names() else None


def from_torchvision(name: str, request: Request, tag: str = "DEFAULT") -> Built:
    from torchvision import models

    weights = torchvision_weights(name, tag)
    options: dict[str, Any] = {"num_classes": request.classes or 1000}
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    model = models.get_model(name, **options)
    if request.pretrained:
        with _fetching(f"the weights {tag} of {name}"):
            state = models.get_model(name, weights=weights).state_dict()
        own = model.state_dict()
        model.load_state_dict(
            own | {key: state[key] for key in own if key in state and state[key].shape == own[key].shape}
        )
    recipe = weights.transforms()
    preprocessing = {
        "size": recipe.crop_size[:1] * 2,
        "mean": recipe.mean,
        "std": recipe.std,
        "crop": recipe.crop_size[0] / recipe.resize_size[0],
        "interpolation": recipe.interpolation.value,
    }
    return Built(
        model, request.pretrained, request.pretrained and options["num_classes"] != 1000, preprocessing
    )


def from_timm(name: str, request: Request) -> Built:
    timm = import_extra("timm", "timm")
    architecture = name.partition(".")[0]
    if ":" not in name and not timm.is_model(architecture):
        raise InputError(f"timm has no model {architecture!r}.{suggestion(architecture, timm.list_models())}")
    with _fetching(f"timm:{name}"):
        # Some of timm's architectures have no published weights.
        pretrained = request.pretrained and (":" in name or timm.get_pretrained_cfg(name).has_weights)
        model = timm.create_model(name, pretrained=pretrained, num_classes=request.classes)
    recipe = timm.data.resolve_model_data_config(model)
    preprocessing = {key: recipe[key] for key in ("mean", "std", "interpolation")}
    preprocessing |= {"size": recipe["input_size"][1:], "crop": recipe["crop_pct"]}
    new_head = pretrained and model.num_classes != model.pretrained_cfg.get("num_classes")
    return Built(model, pretrained, new_head, preprocessing)


def from_hugging_face(name: str, request: Request) -> Built:
    transformers = import_extra("transformers", "hf")
    factory = transformers.AutoModelForImageClassification
    if request.config is not None:
        config = transformers.CONFIG_MAPPING[request.config["model_type"]].from_dict(dict(request.config))
        return Built(factory.from_config(config, trust_remote_code=False), config=request.config)
    with _fetching(f"hf:{name}"), _quiet(transformers):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        own_head = request.classes in (None, config.num_labels)
        config.num_labels = request.classes or config.num_labels
        if request.pretrained:
            model, loaded = factory.from_pretrained(
                name, config=config, ignore_mismatched_sizes=not own_head, output_loading_info=True
            )
            own_head = own_head and not loaded["missing_keys"]
        else:
            model = factory.from_config(config, trust_remote_code=False)
        preprocessing = _hugging_face_preprocessing(transformers, name, config)
    stored = {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}
    return Built(
        model.float(), request.pretrained, request.pretrained and not own_head, preprocessing, stored
    )


def _hugging_face_preprocessing(transformers: Any, name: str, config: Any) -> dict[str, Any]:
    try:
        recipe = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    except OSError:  # A model that was saved without its image processor.
        side = getattr(config, "image_size", None)
        return {"size": (side, side)} if isinstance(side, int) else {}
    size = recipe["size"]
    edge = size.get("shortest_edge")
    if recipe.get("do_center_crop"):
        shape = recipe["crop_size"]["height"], recipe["crop_size"]["width"]
        crop = min(1.0, shape[0] / (edge or size["height"]))
    elif edge:
        shape, crop = (edge, edge), (recipe.get("crop_pct") or 1.0) if edge < 384 else None
    else:
        shape, crop = (size["height"], size["width"]), None
    normalised = recipe.get("do_normalize", True)
    return {
        "size": shape,
        "crop": crop,
        "mean": recipe["image_mean"] if normalised else (0.0,),
        "std": recipe["image_std"] if normalised else (1.0,),
        "interpolation": "bicubic" if recipe.get("resample") == 3 else "bilinear",
    }


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each hub client has its own family of errors.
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
