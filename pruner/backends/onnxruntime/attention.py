"""Attention in a third of the operators of the exporter's own form, whose overhead a small model feels."""

from typing import Any

import torch
from onnxscript import opset20

op: Any = opset20  # Its annotations do not allow for the plain numbers that it takes.
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_MASKED = torch.finfo(torch.float32).min


def lean_attention(program: torch.export.ExportedProgram) -> dict[Any, Any]:
    """A translation table for the exporter, which is empty unless every attention is of the plain kind."""
    calls = [
        node.normalized_arguments(program.graph_module, normalize_to_only_use_kwargs=True)
        for node in program.graph.find_nodes(op="call_function", target=_ATTENTION)
    ]
    is_plain = all(each and _is_plain(each.kwargs) for each in calls)
    return {_ATTENTION: _translated} if is_plain else {}


def _is_plain(given: dict[str, Any]) -> bool:
    query = given["query"].meta["val"]
    return (
        query.ndim == 4
        and query.dtype == torch.float32
        and isinstance(query.shape[-1], int)
        and isinstance(given.get("scale") or 1.0, float)
        and not any(given.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    )


def _translated(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = op.Mul(scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_flags = attn_mask.dtype.name == "BOOL"
        scores = op.Add(scores, op.Where(attn_mask, 0.0, _MASKED) if is_flags else attn_mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)
