"""Choosing among a run's finished stages, by `--stage`, `--speedup` or `--max-drop`."""

import shlex
from argparse import Namespace
from collections.abc import Callable

from infoprune.errors import InputError
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import OWN_TASK, Result

from ..config.parsing import make_config
from ..judge.choice import Choice, choice_of
from ..judge.verdict import verdict_of


def asked_for(arguments: Namespace) -> tuple[float | None, float | None]:
    """The speed-up and the limit, checked as those of `run` are."""
    make_config({"speedup": arguments.pick_speedup, "max_drop": arguments.pick_max_drop})
    return arguments.pick_speedup, arguments.pick_max_drop


def chosen_stage(arguments: Namespace, files: RunFiles, tell: Callable[[str], None]) -> int | None:
    """The stage to use, or None for the run's result. It tells how a stage that it picks stands."""
    if (asked := asked_for(arguments)) == (None, None):
        return arguments.stage
    if arguments.stage is not None:
        raise InputError("Give --stage, or else --speedup and --max-drop, which pick one.")
    finished_stages(files)
    choice = choice_of(files, files.timings_here()).again(*asked)
    if choice.goal.amount and not choice.goal.is_met_by(choice.end, choice.start):
        raise InputError(_out_of_reach(choice))
    verdict = verdict_of(choice)
    facts = [f"  {name}: {text}" for name, text in verdict.facts.items() if name != "Size"]
    reasons = [f"  {each}" for each in (verdict.reason, *verdict.cautions)]
    tell("\n".join([f"Picked stage {choice.stage}. Verdict: {verdict.accuracy}.", *facts, *reasons]))
    return choice.stage


def finished_stages(files: RunFiles) -> list[Result]:
    files.run()  # Refuses what is no run folder.
    if not (results := files.all_results()):
        raise InputError(f"{files.path} has no finished stage yet. Run: infoprune resume {files.path}")
    return results


def _out_of_reach(choice: Choice) -> str:
    goal, fastest = choice.goal, max(choice.curve.stages, key=lambda each: each.speedup)
    wanted = f"No stage is {goal.amount:g}× as fast"
    if not choice.is_allowed:
        return f"No stage is within --max-drop {goal.max_drop:g} of the teacher. Leave that out, or raise it."
    if goal.is_met_by(fastest, choice.start):
        return (
            f"{wanted} within --max-drop {goal.max_drop:g}. The fastest within it is stage {choice.stage}, "
            f"at {choice.end.speedup:.2f}×. Leave out one of the two flags."
        )
    return (
        f"{wanted}. The fastest is stage {fastest.stage}, at {fastest.speedup:.2f}×. To go further: "
        f"infoprune resume {shlex.quote(str(choice.folder.path))} --speedup {goal.amount:g}"
    )


def refuse_own_task(files: RunFiles) -> None:
    if files.run().task == OWN_TASK:
        raise InputError(
            "This run was made with your own Task or batches, which only your program can give. Open its "
            f"model in Python, with infoprune.load({str(files.path)!r}, model=your_model), and call it there."
        )
