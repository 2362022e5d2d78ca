"""Prunes an extractive question answerer by exact match, on made-up passages that it first learns to read.

Needs transformers. For your own work, replace `passages` with tokenised questions, `trained_reader` with
`AutoModelForQuestionAnswering.from_pretrained`, and `collate` with `DataCollatorWithPadding`.
"""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForQuestionAnswering

import infoprune

OPENS, CLOSES = 1, 2


def passages(count):
    """Random words of any length. The answer runs from one mark to another."""
    found = []
    for length in torch.randint(10, 24, (count,)).tolist():
        words, (start, end) = torch.randint(3, 40, (length,)), torch.randperm(length)[:2].sort().values
        words[start], words[end] = OPENS, CLOSES
        found.append((words, start, end))
    return found


def collate(samples):
    words, starts, ends = zip(*samples, strict=True)
    ids = pad_sequence(list(words), batch_first=True)
    positions = {"start_positions": torch.stack(starts), "end_positions": torch.stack(ends)}
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), **positions}


def exact_match(model, batches):
    right = []
    for batch in batches:
        output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        start, end = output.start_logits.argmax(1), output.end_logits.argmax(1)
        right.append((start == batch["start_positions"]) & (end == batch["end_positions"]))
    return 100 * torch.cat(right).float().mean()


def loss(model, batch):
    return model(**batch).loss


def trained_reader(batches, epochs):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 128}
    model = BertForQuestionAnswering(BertConfig(vocab_size=40, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(epochs):
        for batch in batches:
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    train = DataLoader(passages(256), 8, shuffle=True, collate_fn=collate)
    val = DataLoader(passages(128), 8, collate_fn=collate)
    model = trained_reader(train, epochs=2)

    task = infoprune.Task(exact_match, loss, name="exact match")
    folder = infoprune.stages.run(
        model, train, val=val, task=task, shrink="all", cut_macs=0.5, epochs=1, rounds=2
    )

    with torch.no_grad():
        print(f"exact match {exact_match(infoprune.load(folder, model=model), val):.1f}, in {folder}")
