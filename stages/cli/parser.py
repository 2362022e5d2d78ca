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
    "resume": "continue a run from its stored settings, or take a finished one further",
    "units": "list a model's units and their cost, and what each move can cut",
    "evaluate": "measure accuracy, size and latency",
    "predict": "give a run's answers for files, folders, tables or texts",
    "inspect": "show a run's status, stages and scores, or several runs side by side",
    "time": "time a run's stages on this machine, and pick again; needs no data",
    "report": "write a run's report.html",
    "export": "write a checked ONNX, torch.export or GGUF file, or a folder for transformers",
}
_MEASURING = ["task", "seed", "device", "latency_batch", "runtime", "latency_threads"]
_SETTINGS = {  # Of the commands that do not take them all.
    "units": [*ModelConfig.model_fields],
    "evaluate": [*ModelConfig.model_fields, *DataConfig.model_fields, *_MEASURING],
    "predict": ["architecture", "input_column"],
    "report": ["data", "val", "test"],
    "export": ["architecture", "latency_threads"],
    "time": ["architecture", "runtime", "latency_batch", "latency_threads", "device"],
}
_CHOOSING = {
    "speedup": ("pick the best stage that is this many times as fast", "X"),
    "max_drop": ("pick the fastest stage that loses no more than this", "P"),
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


def _add_settings(parser: Any, names: Iterable[str], has_defaults: bool = True) -> None:
    for name in names:
        field, default = FIELDS[name], FIELDS[name]["default"]
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        text = field["description"].replace("%", "%%") + (
            "" if default in (None, False) or not has_defaults else f" (default: {shown})"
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

    def add(to: str, name: str, help: str | None = None, **options: Any) -> None:
        for command in to.split():
            commands[command].add_argument(name, help=help, **options)

    add("resume report export predict time", "folder", "the run folder", metavar="DIR")
    add("evaluate", "folder", "a run folder, or give --model", metavar="DIR", nargs="?")
    add("inspect", "folders", metavar="DIR|scores.npy", nargs="+")
    add("predict", "inputs", "a file, folder, table or text", metavar="INPUT", nargs="+")
    add("evaluate inspect export predict", "--stage", "that stage only", type=int, metavar="N")
    for name, (text, metavar) in _CHOOSING.items():
        add(
            "evaluate export predict time", flag(name), text, dest=f"pick_{name}", type=float, metavar=metavar
        )
    add("plan units evaluate inspect predict time", "--json", "print only JSON", action="store_true")
    add(
        "predict",
        "--new-tokens",
        "the most that a language model writes (default: 128)",
        type=int,
        metavar="N",
    )
    add("report", "--samples", "add texts or thumbnails whose answer changed", action="store_true")
    add("inspect", "--csv", "print the unit tables as CSV", action="store_true")
    add("inspect", "--remove", "preview ckmeans' and rank's choice", dest="preview", type=int, metavar="N")
    add("export", "--format", "(default: from the file's suffix)", metavar="onnx|pt2|gguf|hf")
    add("export", "--to", required=True, metavar="PATH")
    add("run", "--launched", argparse.SUPPRESS)  # A worker's settings, under --nproc.
    for name, settings in _SETTINGS.items():
        _add_settings(commands[name], settings, has_defaults=name != "time")  # Those are the run's own.
    for name in ("run", "plan", "resume"):
        commands[name].usage = f"%(prog)s {'DIR ' * (name == 'resume')}[FLAG ...]"
        main = commands[name].add_argument_group("main flags")
        _add_settings(main, [each for each in _MAIN if (name, each) != ("resume", "out")])
        main.add_argument("--config", metavar="FILE.toml", help="settings, which flags override")
        for group in COMPONENTS:
            others = [each for each in group.model_fields if each not in _MAIN]
            _add_settings(commands[name].add_argument_group(group.__doc__), others)
    commands["run"].description = f"{_COMMANDS['run']}\n\n{_EXAMPLES}"
    commands["run"].formatter_class = argparse.RawDescriptionHelpFormatter
    return parser, commands


def parse(words: list[str]) -> argparse.Namespace | None:
    parser, commands = make_parser()
    if not words:
        parser.print_help()
        return None
    if not words[0].startswith("-") and words[0] not in commands:
        raise InputError(f"There is no command {words[0]!r}.{suggestion(words[0], commands)} See --help.")
    arguments, unknown = parser.parse_known_args(words)
    if unknown or not arguments.command:
        word = (unknown or words)[0].partition("=")[0]
        known = commands.get(arguments.command, parser)._option_string_actions
        raise InputError(f"{word} is not understood here.{suggestion(word, known)} See --help.")
    arguments.settings = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    return arguments
