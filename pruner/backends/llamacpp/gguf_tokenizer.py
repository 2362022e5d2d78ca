"""A tokenizer as a GGUF file describes it."""

import json
from typing import Any

import gguf

from ...errors import RunError
from ...language.vocabulary import description

# llama.cpp knows each way to split a text by a name. These marks in `tokenizer.json` tell them apart.
_SPLITTERS = {r"\\p{N}{1,3}": "llama-bpe", r"|\\p{N}|": "qwen2", '"individual_digits": true': "smollm"}


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, size: int, ends: list[int]) -> None:
    """`size` is the model's number of tokens, which may be padded."""
    if not (found := description(tokenizer)):
        raise RunError("Only a tokenizer that merges pairs can be written to a GGUF file.")
    model, added = found["model"], {each["id"]: each for each in found["added_tokens"]}
    names = {number: token for token, number in model["vocab"].items()}
    names |= {number: each["content"] for number, each in added.items()}

    def kind(number: int) -> gguf.TokenType:
        if number in added:
            return gguf.TokenType.CONTROL if added[number]["special"] else gguf.TokenType.USER_DEFINED
        if model.get("byte_fallback") and names.get(number, "").startswith("<0x"):
            return gguf.TokenType.BYTE
        return gguf.TokenType.NORMAL if number in names else gguf.TokenType.UNUSED

    if model.get("byte_fallback"):  # As in SentencePiece, where the pair with the best score merges first.
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(names.get(number, ""), -1e9) for number in range(size)])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        splitter = json.dumps(found["pre_tokenizer"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(
            next((name for mark, name in _SPLITTERS.items() if mark in splitter), "gpt-2")
        )
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_token_list([names.get(number, f"[PAD{number}]") for number in range(size)])
    writer.add_token_types([kind(number) for number in range(size)])
    for name in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{name}_token_id")) is not None and number < size:
            getattr(writer, f"add_{name}_token_id")(number)
    for number in [each for each in ends if each != tokenizer.eos_token_id][:1]:
        writer.add_eot_token_id(number)
    around = tokenizer("a")["input_ids"]
    writer.add_add_bos_token(around[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(around[-1] == tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
