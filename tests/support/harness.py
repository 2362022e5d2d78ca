"""Data, processes and comparisons shared by the tests and by the kill benchmark."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from forks import CLI, Fork
from PIL import Image
from sklearn.datasets import load_digits

ROOT = Path(__file__).resolve().parents[2]
PIPELINE = [sys.executable, str(ROOT / "pipeline.py")]
VICTIM = f"{ROOT / 'tests/support/victim.py'}:build"
QUICK = {"rounds": 2, "round_size": 40, "batch_size": 32, "train_epochs": 1, "epochs": 0.5, "device": "cpu"}
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def write_digits(path, count=400):
    digits = load_digits()
    x, y = (digits.images * 255 / 16).round().astype(np.uint8), digits.target
    np.savez(path, x_train=x[:count], y_train=y[:count], x_test=x[-101:], y_test=y[-101:])
    return path


def fill(root, classes, count=4, name="{}.png"):
    for label, each in enumerate(classes):
        (root / each).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            noise = np.random.default_rng([label, number]).integers(40, size=(8, 8, 3))
            Image.fromarray((noise + 60 * label).astype(np.uint8)).save(root / each / name.format(number))
    return root


def flags(**settings):
    pairs = [
        (f"--{name.replace('_', '-')}", str(value)) for name, value in settings.items() if value is not None
    ]
    return [word for pair in pairs for word in pair]


def victim_run(data, out, **changes):
    """A run with every phase, dropout, augmentation, and checkpoints inside an epoch."""
    settings = QUICK | {
        "model": VICTIM,
        "data": data,
        "out": out,
        "train_epochs": 2,
        "epochs": 4,
        "rounds": 7,
    }
    settings |= {"remove": 3, "stages": 2, "augment": "crop-flip", "checkpoint_steps": 3}
    return ["run", *flags(**settings | changes)]


def start(words, program=None, **environment):
    """Runs `program`, by default the command line. One that starts with `module:function` runs in a fork."""
    entry, *first = program or [CLI]
    if entry != sys.executable and ":" in entry:
        return Fork(entry, [*first, *map(str, words)], os.environ | ENVIRONMENT | environment)
    return subprocess.Popen(
        [*program, *map(str, words)],
        env=os.environ | ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    return process.returncode, output


def finish(words, program=None, **environment):
    code, output = wait(start(words, program, **environment))
    assert code == 0, output
    return output


def torchrun(*options):
    return ["torch.distributed.run:main", "--local-addr", "127.0.0.1", *map(str, options), PIPELINE[1]]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def results_of(folder):
    """Every byte that a run computes. Only timings are left out."""
    paths = [
        path
        for path in Path(folder).glob("stage_*/*")
        if path.suffix in (".npy", ".npz", ".safetensors", ".csv", ".onnx")
    ]
    assert summary(folder)["status"] == "finished" and len(paths) >= 6
    untimed = [
        stage
        | dict.fromkeys(["latency_ms", "speedup", "speedup_interval", "timing_noisy", "phases"])
        | {"int8": stage.get("int8") and stage["int8"] | {"float_speedup": 0}}
        for stage in summary(folder)["stages"]
    ]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths} | {"stages": untimed}


def differences(folder, reference):
    actual, expected = results_of(folder), results_of(reference)
    return sorted(name for name in actual | expected if actual.get(name) != expected.get(name))


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def write_stripes(root, count=24, size=(40, 56), names=("ant", "bee", "cat"), seed=0):
    """Class folders of noisy stripes, whose angle is the label."""
    rng, (row, column) = np.random.default_rng(seed), np.indices(size)
    for number in range(count):
        label = number % len(names)
        angle = np.pi * label / len(names)
        wave = np.sin(0.5 * (row * np.cos(angle) + column * np.sin(angle)) + rng.uniform(0, 7))
        pixels = (128 + 60 * wave[..., None] + rng.normal(0, 30, (*size, 3))).clip(0, 255)
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(root / names[label] / f"{number}.png")
    return root
