"""Tiny text models, saved as a hub would hold them, and texts that they can learn."""

import csv
import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

TOPICS = {"cards": "card pin chip lost", "money": "pay cash fee rate", "login": "app code reset phone"}
FILLERS = ["the", "a", "my", "is", "not", "why", "how", "can", "i", "it", "was", "please"]
SPECIAL = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
WORDS = [*SPECIAL.values(), *" ".join(TOPICS.values()).split(), *FILLERS]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": len(WORDS)}
FAMILIES = {
    "bert": (transformers.BertConfig, {"intermediate_size": 64}),
    "distilbert": (transformers.DistilBertConfig, {"hidden_dim": 64}),
    "roberta": (transformers.RobertaConfig, {"intermediate_size": 64, "type_vocab_size": 1}),
}
HEADS = {
    "classifier": transformers.AutoModelForSequenceClassification,
    "tagger": transformers.AutoModelForTokenClassification,
    "encoder": transformers.AutoModel,
}


def tokenizer(family="bert"):
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=24, model_input_names=names, **SPECIAL
    )


def encoder(family="bert", head="classifier", **changes):
    kind, own = FAMILIES[family]
    names = {} if head == "encoder" else {"id2label": dict(enumerate(TOPICS))}
    sizes = {"max_position_embeddings": 26, "pad_token_id": 1, "initializer_range": 0.15}
    torch.manual_seed(0)
    return HEADS[head].from_config(kind(**_SIZES | own | names | sizes | changes)).eval()


def save_encoder(folder, family="bert", head="classifier", pooling=None):
    encoder(family, head).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    if pooling:
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(kinds.items())
        ]
        flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 32} | flags))
    return f"hf:{folder}"


def samples(count, seed=0):
    """Texts of 3 to 14 words, with their topics."""
    chance, found = np.random.default_rng(seed), []
    for number in range(count):
        topic = list(TOPICS)[number % 3]
        words = [*chance.choice(TOPICS[topic].split(), 2), *chance.choice(FILLERS, chance.integers(1, 13))]
        found.append((" ".join(chance.permutation(words)), topic))
    return found


def write_csv(path, rows, header=("text", "label"), **dialect):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return path


def write_topics(folder, count=192):
    for seed, (name, size) in enumerate({"train": count, "val": 45, "test": 60}.items()):
        write_csv(folder / f"{name}.csv", samples(size, seed))
    return folder


def batch(count=6, family="bert", **options):
    texts = [text for text, _ in samples(count, 9)]
    return dict(tokenizer(family)(texts, return_tensors="pt", **{"padding": True} | options))
