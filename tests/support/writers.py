"""Tiny causal language models, saved as a hub would hold them, and texts for them."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from infoprune.sources import Request, build

COLOURS = {"grass": "green", "sky": "blue", "snow": "white", "coal": "black"}
_WORDS = [*COLOURS, *COLOURS.values(), "the", "a", "is", "was", "under", "beside", "very", "never", "and"]
RARE = ["photosynthesis", "thermodynamics", "kaleidoscope", "quarterback", "mitochondria", "juxtaposition"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 128}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": _GROUPED | {"head_dim": 32},
    "gemma2": _GROUPED | {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 3.0},
    "gemma3_text": _GROUPED
    | {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi": {"intermediate_size": 128},
    "phi3": _GROUPED,
    "gpt2": {"n_inner": 128},
    "gpt_neox": {"intermediate_size": 128},
}
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS, rng.integers(5, 12))).capitalize() + "." for _ in range(count)]


def questions(count, seed=0):
    """Each with its answer, which its last word decides."""
    things = np.random.default_rng(seed).choice([*COLOURS], count)
    return [
        (f"{text} {thing}", COLOURS[thing])
        for text, thing in zip(sentences(count, seed), things, strict=True)
    ]


def write_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@cache
def _trained(pieces):
    core, special = Tokenizer(models.BPE(byte_fallback=pieces)), ["<|text|>", "<|start|>", "<|end|>"]
    alphabet = [] if pieces else pre_tokenizers.ByteLevel.alphabet()
    core.pre_tokenizer = pre_tokenizers.Metaspace() if pieces else pre_tokenizers.ByteLevel(False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=480, special_tokens=special, initial_alphabet=alphabet)
    core.train_from_iterator([*sentences(300), *[" ".join(RARE), " ".join(RARE).upper()] * 3], trainer)
    if pieces:  # As Llama 2's.
        found = json.loads(core.to_str())
        known = found["model"]["vocab"]
        known |= {f"<0x{byte:02X}>": len(known) + byte for byte in range(256)}
        core = Tokenizer.from_str(json.dumps(found | {"pre_tokenizer": None}))
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
        core.post_processor = processors.TemplateProcessing("<|text|> $A", special_tokens=[("<|text|>", 0)])
    return core.to_str()


def tokenizer(chats=False, pieces=False):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(pieces)),
        bos_token="<|text|>",
        eos_token="<|end|>",
        chat_template=TEMPLATE if chats else None,
        model_input_names=["input_ids", "attention_mask"],
    )


def save_writer(folder, family="llama", chats=False, pieces=False, stored=torch.float32, **changes):
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "vocab_size": 768 if pieces else 512,
    }
    sizes |= {"max_position_embeddings": 256, "initializer_range": 0.1}
    ends = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | ends | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("bias" in name or "norm" in name)
    model.generation_config.repetition_penalty = 1.25
    model.to(stored).save_pretrained(folder)
    tokenizer(chats, pieces).save_pretrained(folder)
    return f"hf:{folder}"


def writer(folder, family="llama", **changes):
    return build(save_writer(folder, family, **changes), Request(pretrained=True)).model.eval()


def example():
    ids = torch.zeros(1, 8, dtype=torch.int64)
    return {"input_ids": ids, "attention_mask": ids + 1}
