"""Writing a model of the Llama or Qwen layout as a GGUF file, one tensor at a time."""

import os
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from ...errors import RunError
from ...language.building import as_stock
from ...language.notes import notes_of
from ...language.running import end_tokens
from ...language.vocabulary import tokenizer_of
from .gguf_tokenizer import add_tokenizer

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_UNEVEN = "deci"  # The one architecture whose layers may differ.
_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
_THINNEST_MLP = 32  # With none at all, llama.cpp would skip the layer's attention too.


def write_gguf(model: Any, path: Path) -> None:
    stock, stored = as_stock(model), notes_of(model).stored_type
    kind, skipped = stock.config.model_type, notes_of(stock).skipped
    if kind not in ARCHITECTURES or (skipped and kind == "qwen3"):
        what = "this model" if kind in ARCHITECTURES else f"the {kind} layout"
        raise RunError(f"A GGUF file cannot describe {what}. Export it with --format hf.")
    architecture = _UNEVEN if skipped else ARCHITECTURES[kind]
    if (
        architecture == "qwen2"
        and stock.config.num_attention_heads * _head_size(stock.config) != stock.config.hidden_size
    ):
        architecture = "llama"  # It computes the same, and can have fewer heads.
    writer, tensors = gguf.GGUFWriter(path, architecture), _tensors(stock, architecture)
    _add_settings(writer, stock, tensors)
    writer.add_file_type(_TYPES[stored][1])
    add_tokenizer(writer, tokenizer_of(model), stock.config.vocab_size, end_tokens(model))
    types = {name: stored if each.ndim == 2 else torch.float32 for name, each in tensors.items()}
    for name, each in tensors.items():
        size, raw = each.numel() * types[name].itemsize, _TYPES[types[name]][0]
        writer.add_tensor_info(name, tuple(each.shape), np.dtype(np.float32), size, raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, each in tensors.items():
        if architecture in ("llama", _UNEVEN) and name.split(".")[-2] in ("attn_q", "attn_k"):
            # These rotate neighbouring channels, where transformers pairs the two halves of a head.
            each = each.unflatten(0, (-1, 2, _head_size(stock.config) // 2)).transpose(1, 2).flatten(0, 2)
        writer.write_tensor_data(each.to("cpu", types[name]).contiguous().view(torch.uint8).numpy())
    writer.close()


def _tensors(model: Any, architecture: str) -> dict[str, Tensor]:
    config, number = model.config, {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names, state = gguf.get_tensor_name_map(number, config.num_hidden_layers), dict(model.named_parameters())
    for path in notes_of(model).skipped:
        if path.endswith("mlp"):
            zeros = torch.zeros(_THINNEST_MLP, config.hidden_size)
            sides = {"gate": zeros, "up": zeros, "down": zeros.T}
            state |= {f"{path}.{name}_proj.weight": each for name, each in sides.items()}
        else:
            del state[f"{path.rpartition('.')[0]}.input_layernorm.weight"]
    tensors = {str(names.get_name(key, (".weight", ".bias"))): each.detach() for key, each in state.items()}
    rates, size = model.model.rotary_emb.inv_freq.cpu(), _head_size(config)
    factors = _rope_base(config) ** -(torch.arange(0, size, 2) / size) / rates
    return (
        tensors if torch.allclose(factors, torch.ones(()), 1e-3) else tensors | {"rope_freqs.weight": factors}
    )


def _add_settings(writer: gguf.GGUFWriter, model: Any, tensors: dict[str, Tensor]) -> None:
    config, size = model.config, _head_size(model.config)

    def counts(name: str, unit: int) -> Any:
        layers = range(config.num_hidden_layers)
        found = [len(tensors.get(f"blk.{each}.{name}.weight", ())) // unit for each in layers]
        return found if writer.arch == _UNEVEN else found[0]

    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_feed_forward_length(counts("ffn_up", 1))
    writer.add_head_count(counts("attn_q", size))
    writer.add_head_count_kv(counts("attn_k", size))
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(_rope_base(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope_base(config: Any) -> float:
    return float((getattr(config, "rope_parameters", None) or vars(config))["rope_theta"])


def output_weight(file: os.PathLike[str]) -> np.ndarray:
    """The head's matrix, as the file's quantisation has left it."""
    tensors = {each.name: each for each in gguf.GGUFReader(Path(file)).tensors}
    head = tensors.get("output.weight") or tensors["token_embd.weight"]
    return np.array(gguf.dequantize(head.data, head.tensor_type), np.float32)
