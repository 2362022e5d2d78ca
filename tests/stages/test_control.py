"""Timing a stage beside the one that it builds on, on a clock whose readings are given."""

from types import SimpleNamespace

import pytest

from infoprune.backends.timing import Timing
from infoprune.runs.records import Phases
from infoprune.stages.steps.control import Control

BASE = SimpleNamespace(stage=1, file="model.gguf", reference_ms=100, latency_ms=50)


def control_reading(timing):
    clock = SimpleNamespace(
        reference="reference",
        serve_file=lambda *_: "base",
        forms=lambda _: ["float", "int8"],
        time_served=lambda *_: timing,
    )
    return Control(clock, SimpleNamespace(plan=lambda _: [], served=lambda _: b""), BASE)


def test_a_request_keeps_its_phases_in_step_with_the_corrected_speed_up():
    # Alone, the three take 100, 50 and 25.
    timing = control_reading(Timing([120, 100, 50], (2.3, 2.5), phases=Phases(3, 2.1, 0.2))).time(["cut"])
    assert timing.ms == pytest.approx([100, 25])
    assert timing.phases.prompt_speedup == pytest.approx(5)
    assert timing.phases.generation_speedup == pytest.approx(3.5)
    assert timing.phases.prompt_share == 0.2


def test_a_machine_as_busy_as_before_is_taken_at_its_word():
    timing = control_reading(Timing([108, 55, 27], (3.9, 4.1))).time(["cut"])
    assert (timing.ms, timing.interval) == ([108, 27], (3.9, 4.1))


@pytest.mark.parametrize(("own", "fastest"), [([40, 20], (20, 5, True)), ([25, 40], (25, 4, False))])
def test_a_cut_counts_in_its_faster_form(own, fastest):
    assert control_reading(Timing([100, 50, *own], (1, 1))).fastest_form(None) == fastest
