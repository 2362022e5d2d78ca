"""A small user's model that, on request, harms the process it runs in.

HARM="ACTION STAGE:STEP N RANK" acts on worker RANK the N-th time that the audit event "infoprune.step"
names that stage and step. The step "writing" is the moment before a file gets its name. With HARM_ONCE=FILE
it acts only if FILE is missing, and writes its process id there. RANK may be "any", and FILE may hold {}
for the rank.
"""

import os
import resource
import signal
import sys
import time
from pathlib import Path

from torch import nn

from infoprune.stages.steps import quantise, speed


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


def lie_in_wait(action, point, count, rank):
    own, stage, left = os.environ.get("RANK", "0"), None, int(count)

    def follow(event, details):
        nonlocal stage, left
        if event not in ("infoprune.step", "os.rename"):
            return
        stage, step = details if event == "infoprune.step" else (stage, "writing")
        if f"{stage}:{step}" != point or (left := left - 1):
            return
        if once := os.environ.get("HARM_ONCE", "").format(own):
            if Path(once).exists():
                return
            Path(once).write_text(str(os.getpid()))
        act(action)

    if rank in (own, "any"):
        sys.addaudithook(follow)


if harm := os.environ.pop("HARM", None):  # This file is run again for each model that is built.
    lie_in_wait(*harm.split())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Dropout(0.1),
        )

    def forward(self, x):
        return x + self.body(x)


def build(num_classes=10):
    blocks = [Block() for _ in range(5)]
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), *blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, num_classes)
    )


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()
        self.body = nn.Sequential(*layers, nn.Conv2d(32, 32, 3, padding=1))

    def forward(self, x):
        return x + self.body(x)


def wide(num_classes=10):
    """Has room for every move. Its int8 always wins on time, and is always fine-tuned."""
    speed._LEAST_INT8_GAIN, quantise.TOLERANCE = 0, 0
    blocks = [TwoLayers() for _ in range(4)]
    ending = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes)
    return nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), *blocks, *ending)
