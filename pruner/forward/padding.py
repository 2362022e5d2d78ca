"""Batches of padded sequences, of which only the real tokens may count."""

from collections.abc import Mapping

from torch import Tensor

MASK = "attention_mask"


class Padded(dict[str, Tensor]):
    """Tokens that are padded on the right, for a model that takes any length."""


def mask_of(inputs: object) -> Tensor | None:
    """True at the real tokens, as `[samples, length]`."""
    mask = inputs.get(MASK) if isinstance(inputs, Mapping) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None


def trimmed(tokens: Padded) -> Padded:
    """Without the columns that hold only padding."""
    longest = int(tokens[MASK].sum(1).max())
    return Padded({name: each[:, :longest] for name, each in tokens.items()})


def by_length(inputs: object, labels: Tensor) -> tuple[object, Tensor]:
    """Sorted so that chunks of them need little padding. Other inputs stay as they are."""
    if not isinstance(inputs, Padded):
        return inputs, labels
    order = inputs[MASK].sum(1).argsort(stable=True)
    return Padded({name: each[order] for name, each in inputs.items()}), labels[order.to(labels.device)]


def real_rows(values: Tensor, mask: Tensor | None) -> Tensor:
    """A row for each real token, if the values have one for each token."""
    tokens = _batch_first(values, mask)
    return values if tokens is None else tokens[mask]


def pooled(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each sample's mean over its real tokens, if the values have a row for each token."""
    if mask is None or (tokens := _batch_first(values, mask)) is None:
        return values
    return tokens.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _batch_first(values: Tensor, mask: Tensor | None) -> Tensor | None:
    if mask is None or values.ndim != 3:
        return None
    forms = (values, values.transpose(0, 1), values.mT)  # Also sequence first, and channels first.
    return next((each for each in forms if each.shape[:2] == mask.shape), None)
