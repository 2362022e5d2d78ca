"""Models from torchvision and timm, each with its own preprocessing."""

from typing import Any

from ..errors import InputError, import_extra, suggestion
from ..runs.records import Resize
from .request import Built, Request, check_takes_labels, fetching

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
        with fetching(f"the weights {tag} of {name}"):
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
    return Built(model, request.pretrained, new_head, preprocessing, config=options or None)


def from_timm(name: str, request: Request) -> Built:
    timm = import_extra("timm", "timm")
    architecture = name.partition(".")[0]
    if ":" not in name and not timm.is_model(architecture):
        raise InputError(f"timm has no model {architecture!r}.{suggestion(architecture, timm.list_models())}")
    if request.config:
        return Built(timm.create_model(num_classes=request.classes, **request.config), config=request.config)
    with fetching(f"timm:{name}"):
        # Some of timm's architectures have no published weights.
        pretrained = request.pretrained and (":" in name or timm.get_pretrained_cfg(name).has_weights)
        model = timm.create_model(name, pretrained=pretrained, num_classes=request.classes)
        is_classifier = request.classes and request.output == "classes"
        if pretrained and is_classifier and model.pretrained_cfg.get("num_classes") == 1:
            check_takes_labels(f"timm:{name}", None if request.classes == 2 else "scores")
            model = timm.create_model(name, pretrained=True)
        config = _timm_config(timm, name, model)
    preprocessing = timm_preprocessing(timm.data.resolve_model_data_config(model))
    new_head = pretrained and model.num_classes != model.pretrained_cfg.get("num_classes")
    names = model.pretrained_cfg.get("label_names") if pretrained else None
    classes = names if isinstance(names, list) else None
    own = None if new_head else classes
    return Built(model, pretrained, new_head, preprocessing, config=config, classes=own, hub_classes=classes)


def _timm_config(timm: Any, name: str, model: Any) -> dict[str, Any] | None:
    """What a repository or a folder adds to the architecture. timm itself knows its other models."""
    place, rest = timm.models.parse_model_name(name)
    if not place:
        return None
    hub = timm.models._hub
    _, architecture, arguments = (
        hub.load_model_config_from_hf(rest) if place == "hf-hub" else hub.load_model_config_from_path(rest)
    )
    arguments.pop("num_classes", None)
    return {"model_name": architecture, "pretrained_cfg": model.pretrained_cfg, **arguments}


def timm_preprocessing(recipe: dict[str, Any]) -> dict[str, Any]:
    (_, height, width), share = recipe["input_size"], recipe["crop_pct"]
    modes: Any = {"squash": "exact", "border": "contain"}
    mode = modes.get(recipe["crop_mode"], "shortest" if height == width else "cover")
    preprocessing = {key: recipe[key] for key in ("mean", "std", "interpolation")}
    preprocessing |= {"size": (height, width), "crop": None if mode == "exact" else share}
    preprocessing |= {"resize": Resize((int(height / share), int(width / share)), mode)}
    return preprocessing
