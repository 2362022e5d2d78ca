"""The command line. It imports no torch, so that `--help` and `inspect` answer at once."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import fields
from importlib import import_module
from typing import Any, NoReturn

from infoprune import __version__
from infoprune.errors import InputError, RunError, suggestion

from .config import GROUPS, DataSettings, ModelSettings
from .console import is_first_worker, say
from .settings import FIELDS, flag, kind_of
from .signals import LAUNCHER_PID, Interrupted, exit_with_parent

_COMMANDS = {
    "run": "prune a model stage by stage; with no flags, a demo on digits",
    "resume": "continue a run from its stored settings",
    "units": "list a model's units, their cost, and the deepest cut",
    "evaluate": "measure accuracy, size and latency",
    "inspect": "show a run's status, stages and scores",
    "report": "write a run's report.html",
    "export": "write a checked ONNX or torch.export file",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _add_settings(parser: Any, names: Iterable[str]) -> None:
    for name in names:
        rules, default = FIELDS[name].metadata, FIELDS[name].default
        kind, several = kind_of(name)
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text = rules["help"] + ("" if default in (None, False) else f" (default: {shown})")
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            choices = "|".join(rules.get("choices", ()))
            options = {"metavar": choices or rules.get("metavar") or {int: "N", float: "X"}.get(kind)}
            options |= {"nargs": "+", "action": "extend"} if several else {}
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=text, **options)


def _names(group: type) -> list[str]:
    return [field.name for field in fields(group)]


def make_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="infoprune", description="Make a trained image classifier shallower and faster.")
    parser.add_argument("--version", action="version", version=f"infoprune {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands: dict[str, argparse.ArgumentParser] = {
        name: subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in _COMMANDS.items()
    }
    for name in ("resume", "report", "export"):
        commands[name].add_argument("folder", metavar="DIR", help="the run folder")
    commands["evaluate"].add_argument(
        "folder", metavar="DIR", nargs="?", help="a run folder, or give --model"
    )
    commands["inspect"].add_argument("folder", metavar="DIR|scores.npy")
    for name in ("run", "resume"):
        commands[name].add_argument("--config", metavar="FILE.toml", help="settings, which flags override")
        for group in GROUPS:
            names = [each for each in _names(group) if (name, each) != ("resume", "out")]
            _add_settings(commands[name].add_argument_group(group.__doc__), names)
    _add_settings(commands["units"], _names(ModelSettings))
    measuring = ["seed", "device", "latency_batch", "loader_workers"]
    _add_settings(commands["evaluate"], [*_names(ModelSettings), *_names(DataSettings), *measuring])
    _add_settings(commands["export"], ["architecture"])
    for name in ("evaluate", "inspect", "export"):
        commands[name].add_argument("--stage", type=int, metavar="N", help="that stage only")
    for name in ("units", "evaluate", "inspect"):
        commands[name].add_argument("--json", action="store_true", help="print only JSON")
    commands["inspect"].add_argument("--csv", action="store_true", help="print the unit tables as CSV")
    commands["inspect"].add_argument(
        "--remove",
        dest="preview",
        type=int,
        metavar="N",
        help="preview which N units ckmeans and rank would remove",
    )
    commands["export"].add_argument("--format", metavar="onnx|pt2", help="(default: from the file's suffix)")
    commands["export"].add_argument("--to", required=True, metavar="FILE")
    return parser, commands


def _parse(words: list[str]) -> argparse.Namespace | None:
    parser, commands = make_parser()
    if not words:
        parser.print_help()
        return None
    if not words[0].startswith("-") and words[0] not in commands:
        raise InputError(
            f"There is no command {words[0]!r}.{suggestion(words[0], commands)} See `infoprune --help`."
        )
    arguments, unknown = parser.parse_known_args(words)
    if unknown or not arguments.command:
        word = (unknown or words)[0].partition("=")[0]
        known = commands.get(arguments.command, parser)._option_string_actions
        raise InputError(f"{word} is not understood here.{suggestion(word, known)} See --help.")
    arguments.words = words
    arguments.settings = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    return arguments


def _show_warning(message: Warning | str, *_where: Any, **_more: Any) -> None:
    say(f"warning: {message}")


def main(words: Sequence[str] | None = None) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get(LAUNCHER_PID, 0)))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if (arguments := _parse(list(sys.argv[1:] if words is None else words))) is None:
                return 0
            module = "run" if arguments.command == "resume" else arguments.command
            return import_module(f"infoprune.stages.commands.{module}").main(arguments) or 0
    except BrokenPipeError:  # As under `infoprune inspect DIR | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, RunError, OSError) as error:
        if not getattr(error, "already_shown", False):
            print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, (InputError, FileNotFoundError, PermissionError)) else 1
    except KeyboardInterrupt as stop:
        command = stop.command if isinstance(stop, Interrupted) else None
        if is_first_worker():
            advice = (
                f"The work so far is saved. Continue with: {command}"
                if command
                else "The same command continues."
            )
            print(f"\nInterrupted. {advice}", file=sys.stderr)
        return 128 + (stop.number if isinstance(stop, Interrupted) else 2)
