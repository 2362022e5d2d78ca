"""What the tests leave out of a run to save time. Each has a test of its own that puts it back."""

from infoprune.stages import session
from infoprune.stages.steps import speed


def take_shortcuts():
    speed.TIMING_SECONDS = 0  # The fewest passes: no test judges a speed.
    session.can_export = lambda *_: True
