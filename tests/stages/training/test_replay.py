"""Against the clock, several steps share a batch of images and the teacher's pass over it."""

import weakref
from collections import Counter

import pytest
import torch
from harness import QUICK, VICTIM

from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.training.distill import Teacher
from infoprune.stages.training.replay import Replay
from infoprune.stages.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:The validation images", "ignore:.*ccuracy")


def numbered(batches):
    return ((torch.tensor([batch, part]), None) for batch in batches for part in range(2))


def test_the_order_of_a_short_replay():
    assert list(map(Replay(3, 2).batch_of, range(13))) == [0, 1, 2, 3, 4, 2, 0, 5, 3, 1, 6, 4, 2]


@pytest.mark.parametrize("room", [3, 5, 8, 14, 1000])
def test_each_batch_has_its_turns_from_any_first_step_and_memory_stays_within_its_room(room):
    replay, alive, seen = Replay.within(4, room), {}, []
    for inputs, replayed in replay(numbered, 2, range(400)):
        seen.append(inputs.tolist())
        inputs.zero_()
        alive[tuple(seen[-1])] = weakref.ref(replayed)
        assert sum(each() is not None for each in alive.values()) <= 2 * room
    turns = Counter(batch for batch, part in seen if part)
    assert {turns[batch] for batch in range(replay.held, 80)} == {replay.times} != {1}
    for first in range(0, 60):
        again = [inputs.tolist() for inputs, _ in replay(numbered, 2, range(first, first + 40))]
        assert again == seen[2 * first : 2 * first + 80]


@pytest.mark.parametrize("room", [0, 1, 2])
def test_batches_that_are_too_large_to_keep_come_once(room):
    assert Replay.within(4, room) is None


def test_kept_targets_teach_what_fresh_ones_do(tmp_path, digits, monkeypatch):
    settings = QUICK | {"model": VICTIM, "data": digits, "train_epochs": 0, "remove": 1, "epochs": 2}
    computed, passes = Teacher._computed, []
    monkeypatch.setattr(Teacher, "_computed", lambda *each: passes.append(1) or computed(*each))
    monkeypatch.setattr(Trainer, "replay", lambda *_: Replay(4, 2))
    kept = [row.loss for row in RunFiles(run(out=tmp_path / "kept", **settings)).log(1)]
    assert (len(kept), len(passes)) == (22, 10)
    monkeypatch.setattr(Teacher, "targets", lambda self, inputs, _: computed(self, inputs))
    fresh = [row.loss for row in RunFiles(run(out=tmp_path / "fresh", **settings)).log(1)]
    assert kept == pytest.approx(fresh, rel=0.02)
