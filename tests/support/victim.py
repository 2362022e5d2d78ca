"""A small user's model that, on request, harms the process it runs in.

HARM="ACTION FUNCTION N RANK" acts on worker RANK the N-th time that the model runs a block, or a file
is synced, somewhere below a function of that name. With HARM_ONCE=FILE it acts only if FILE is missing,
and writes its process id there. RANK may be "any", and FILE may hold {} for the rank.
"""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

from infoprune.stages.steps import quantise, speed

calls = 0


def act(action):
    if action == "raise":
        raise ZeroDivisionError("the model's own fault")
    if action == "fill-disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    elif action == "linger":
        time.sleep(200)
    elif action == "kill-launcher":  # And be the first worker to notice.
        launcher = os.getppid()
        os.kill(launcher, signal.SIGKILL)
        while os.getppid() == launcher:
            time.sleep(0.001)
        os._exit(1)
    else:
        os.kill(os.getpid(), getattr(signal, action))


def maybe_harm():
    global calls
    action, function, count, rank = os.environ.get("HARM", "- - 0 -").split()
    own = os.environ.get("RANK", "0")
    frame = sys._getframe() if rank in (own, "any") else None
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    calls += frame is not None
    if frame and calls == int(count):
        if once := os.environ.get("HARM_ONCE", "").format(own):
            if Path(once).exists():
                return
            Path(once).write_text(str(os.getpid()))
        act(action)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Dropout(0.1),
            Tripwire(),
        )

    def forward(self, x):
        return x + self.body(x)


class Tripwire(nn.Module):
    def forward(self, x):
        maybe_harm()
        return x


def build(num_classes=10):
    if "write_atomically" in os.environ.get("HARM", ""):
        os.fsync = lambda descriptor, sync=os.fsync: (maybe_harm(), sync(descriptor))
    blocks = [Block() for _ in range(5)]
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), *blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, num_classes)
    )


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), Tripwire()
        self.body = nn.Sequential(*layers, nn.Conv2d(32, 32, 3, padding=1))

    def forward(self, x):
        return x + self.body(x)


def wide(num_classes=10):
    """Has room for every move. Its int8 always wins on time, is always fine-tuned, and can be harmed."""
    if "calibrate" in os.environ.get("HARM", ""):
        torch.histc = lambda *given, histc=torch.histc: (maybe_harm(), histc(*given))[1]
    speed._LEAST_INT8_GAIN, quantise.TOLERANCE = 0, 0
    blocks = [TwoLayers() for _ in range(4)]
    ending = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes)
    return nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), *blocks, *ending)
