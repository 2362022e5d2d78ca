"""A user's script: a model of sequences with two heads, a ragged loader, and their own metric and loss."""

import json
import multiprocessing
import os
import signal

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import infoprune


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(32, 64), nn.Linear(64, 32), nn.Dropout(0.05)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(x).relu()))


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(3, 32), nn.Sequential(*(Block() for _ in range(4)))
        self.mean, self.each = nn.Linear(32, 1), nn.Linear(32, 2)

    def forward(self, values, attention_mask):
        x, mask = self.blocks(self.first(values)), attention_mask[..., None]
        return {"mean": self.mean((x * mask).sum(1) / mask.sum(1))[:, 0], "each": self.each(x)}


class Series(Dataset):
    def __init__(self, first, count, noise=0.0):
        self.first, self.count, self.noise = first, count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        values = torch.randn(5 + index % 7, 3, generator=torch.Generator().manual_seed(self.first + index))
        return values + self.noise * torch.randn(3)


class Stream(IterableDataset):
    def __iter__(self):
        return (Series(0, 96, 0.1)[index] for index in torch.randperm(96).tolist())


def collate(series):
    mask = pad_sequence([torch.ones(len(each), dtype=torch.long) for each in series], batch_first=True)
    labels = torch.stack([each[:, 0].abs().mean() for each in series])
    return {
        "values": pad_sequence(series, batch_first=True),
        "attention_mask": mask,
        "labels": labels,
        "id": "x",
    }


def errors(model, batch):
    return model(batch["values"], attention_mask=batch["attention_mask"])["mean"] - batch["labels"]


def rmse(model, batches):
    return torch.cat([errors(model, each) for each in batches]).square().mean().sqrt()


def loss(model, batch):
    loss.calls += 1
    if loss.calls == int(os.environ.get("KILL_AT_LOSS", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    return errors(model, batch).square().mean()


loss.calls = 0
TASK = infoprune.Task(rmse, loss, name="rmse", lower_is_better=True)
QUICK = {"rounds": 2, "round_size": 40, "device": "cpu"}


def loader(first=0, count=96, **options):
    return DataLoader(Series(first, count, 0.1 * (first == 0)), 8, collate_fn=collate, **options)


def trained():
    torch.manual_seed(0)
    model = Sums()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in [*loader()] * 8:
        errors(model, batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def main(words):
    kind, settings = words[0], json.loads(words[1])
    multiprocessing.set_start_method("forkserver" if kind == "served" else "fork", force=True)
    data = {
        "shuffled": lambda: loader(shuffle=True, generator=torch.Generator(), num_workers=1),
        "served": lambda: loader(shuffle=True, num_workers=1),
        "stream": lambda: DataLoader(Stream(), 8, collate_fn=collate),
        "split": lambda: loader(sampler=DistributedSampler(range(96), 2, int(os.environ.get("RANK", 0)))),
    }[kind]()
    infoprune.stages.run(trained(), data, val=loader(1000, 32), task=TASK, **QUICK | settings)
