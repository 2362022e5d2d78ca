"""The commands and their flags."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

from infoprune import __version__
from infoprune.errors import InputError, suggestion

from ..config.forms import FIELDS, flag
from ..config.settings import COMPONENTS
from ..data.config import DataConfig
from ..model.config import ModelConfig

_COMMANDS = {
    "run": "prune a model stage by stage; with no flags, a demo on digits",
    "plan": "show the speed-ups within reach and how long a run would take, with no retraining",
    "resume": "continue a run from its stored settings",
    "units": "list a model's units and their cost, and what each move can cut",
    "evaluate": "measure accuracy, size and latency",
    "predict": "classify files, folders, tables or texts with a run's result",
    "inspect": "show a run's status, stages and scores, or several runs side by side",
    "report": "write a run's report.html",
    "export": "write a checked ONNX or torch.export file, or a folder for transformers",
}
_MAIN = "model weights data preset speedup max_drop minutes epochs shrink quantize out".split()  # noqa: SIM905
_EXAMPLES = """examples:
  infoprune run --model timm:resnet18.a1_in1k --data photos/ --preset deploy
  infoprune run --model hf:distilbert/distilbert-base-uncased --data tickets.csv \\
      --preset deploy --speedup 4 --minutes 60
  infoprune run --model my_net.py:build --weights best.pt --data photos/ --cut-macs 0.5"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _add_settings(parser: Any, names: Iterable[str]) -> None:
    for name in names:
        field, default = FIELDS[name], FIELDS[name]["default"]
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        text = field["description"].replace("%", "%%") + (
            "" if default in (None, False) else f" (default: {shown})"
        )
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if field["type"] != "boolean":
            number = {"integer": "N", "number": "X"}.get(field["type"])
            options = {"metavar": "|".join(field["enum"]) or field["metavar"] or number}
            options |= {"nargs": "+", "action": "extend"} if field["several"] else {}
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=text, **options)


def make_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="infoprune", description="Make a trained PyTorch model faster.")
    parser.add_argument("--version", action="version", version=f"infoprune {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands: dict[str, argparse.ArgumentParser] = {
        name: subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in _COMMANDS.items()
    }
    for name in ("resume", "report", "export", "predict"):
        commands[name].add_argument("folder", metavar="DIR", help="the run folder")
    commands["evaluate"].add_argument(
        "folder", metavar="DIR", nargs="?", help="a run folder, or give --model"
    )
    commands["inspect"].add_argument("folders", metavar="DIR|scores.npy", nargs="+")
    commands["predict"].add_argument(
        "inputs", metavar="INPUT", nargs="+", help="a file, folder, table or text"
    )
    _add_settings(commands["predict"], ["architecture", "input_column"])
    for name in ("run", "plan", "resume"):
        command = commands[name]
        command.usage = f"%(prog)s {'DIR ' * (name == 'resume')}[FLAG ...]"
        main = command.add_argument_group("main flags")
        _add_settings(main, [each for each in _MAIN if (name, each) != ("resume", "out")])
        main.add_argument("--config", metavar="FILE.toml", help="settings, which flags override")
        for group in COMPONENTS:
            names = [each for each in group.model_fields if each not in _MAIN]
            _add_settings(command.add_argument_group(group.__doc__), names)
    commands["run"].description = f"{_COMMANDS['run']}\n\n{_EXAMPLES}"
    commands["run"].formatter_class = argparse.RawDescriptionHelpFormatter
    commands["run"].add_argument("--launched", help=argparse.SUPPRESS)  # A worker's settings, under --nproc.
    _add_settings(commands["units"], ModelConfig.model_fields)
    measuring = ["seed", "device", "latency_batch", "runtime", "latency_threads"]
    _add_settings(
        commands["evaluate"], [*ModelConfig.model_fields, *DataConfig.model_fields, "task", *measuring]
    )
    _add_settings(commands["export"], ["architecture", "latency_threads"])
    for name in ("evaluate", "inspect", "export", "predict"):
        commands[name].add_argument("--stage", type=int, metavar="N", help="that stage only")
    for name in ("plan", "units", "evaluate", "inspect", "predict"):
        commands[name].add_argument("--json", action="store_true", help="print only JSON")
    commands["report"].add_argument(
        "--samples", action="store_true", help="add texts or thumbnails whose answer changed, from the data"
    )
    _add_settings(commands["report"], ["data", "val", "test"])
    commands["inspect"].add_argument("--csv", action="store_true", help="print the unit tables as CSV")
    commands["inspect"].add_argument(
        "--remove", dest="preview", type=int, metavar="N", help="preview what ckmeans and rank would remove"
    )
    commands["export"].add_argument(
        "--format", metavar="onnx|pt2|hf", help="(default: from the file's suffix)"
    )
    commands["export"].add_argument("--to", required=True, metavar="PATH")
    return parser, commands


def parse(words: list[str]) -> argparse.Namespace | None:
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
    arguments.settings = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    return arguments
