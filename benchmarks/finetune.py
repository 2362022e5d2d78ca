"""Fine-tunes a starting model with transformers alone, as its owner would have before pruning it.

python benchmarks/finetune.py wnut17 TEXTS/wnut17 OUT
python benchmarks/finetune.py goemotions TEXTS/goemotions OUT
"""

import argparse
from pathlib import Path

import torch
import transformers

BATCH = 32


def wnut17(folder):
    blocks = [
        each.splitlines() for each in (folder / "train.conll").read_text().replace("\t\n", "\n").split("\n\n")
    ]
    sentences = [[line.split("\t") for line in block if "\t" in line] for block in blocks]
    tags = sorted({tag for sentence in sentences for _, tag in sentence})
    name = "dslim/bert-base-NER"
    tokenizer, samples = transformers.AutoTokenizer.from_pretrained(name), []
    for sentence in filter(None, sentences):
        tokens = tokenizer([word for word, _ in sentence], is_split_into_words=True, truncation=True)
        words = tokens.word_ids()
        labels = [
            -100 if word in (None, before) else tags.index(sentence[word][1])
            for word, before in zip(words, [None, *words], strict=False)
        ]
        samples.append({**tokens, "labels": labels})
    model = transformers.AutoModelForTokenClassification.from_pretrained(name, **named(tags))
    return model, tokenizer, samples, transformers.DataCollatorForTokenClassification(tokenizer)


def goemotions(folder):
    labels, name = (folder / "labels.txt").read_text().split(), "distilbert/distilbert-base-uncased"
    tokenizer, samples = transformers.AutoTokenizer.from_pretrained(name), []
    for line in (folder / "train.tsv").read_text().splitlines():
        text, given, _ = line.split("\t")
        wanted = [float(str(number) in given.split(",")) for number in range(len(labels))]
        samples.append({**tokenizer(text, truncation=True, max_length=64), "labels": wanted})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, problem_type="multi_label_classification", **named(labels)
    )
    with torch.no_grad():  # Most labels are rare, which the first steps would otherwise be spent learning.
        model.classifier.bias.copy_(torch.tensor([each["labels"] for each in samples]).mean(0).logit())
    return model, tokenizer, samples, transformers.DataCollatorWithPadding(tokenizer)


def named(labels):
    numbers = {label: number for number, label in enumerate(labels)}
    names = {"id2label": dict(enumerate(labels)), "label2id": numbers}
    return names | {"ignore_mismatched_sizes": True, "attn_implementation": "eager"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["wnut17", "goemotions"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="faster on a CPU that has instructions for it")
    args = parser.parse_args()
    transformers.set_seed(0)
    model, tokenizer, samples, collate = {"wnut17": wnut17, "goemotions": goemotions}[args.work](args.data)
    model.get_input_embeddings().requires_grad_(False)
    steps = args.epochs * -(-len(samples) // BATCH)
    optimizer = torch.optim.AdamW(model.train().parameters(), 7e-5, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 15, steps)
    for _ in range(args.epochs):
        order = sorted(torch.randperm(len(samples)).tolist(), key=lambda row: len(samples[row]["input_ids"]))
        batches = torch.tensor(order).split(BATCH)
        for turn in torch.randperm(len(batches)):
            with torch.autocast("cpu", enabled=args.bf16):
                loss = model(**collate([samples[row] for row in batches[turn]])).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if schedule.last_epoch % 20 == 0:
                print(f"Step {schedule.last_epoch} of {steps}: loss {loss.item():.4f}", flush=True)
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
