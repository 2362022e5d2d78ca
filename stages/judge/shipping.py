"""What to do with a chosen stage: the command to run next, and the one file to ship."""

import shlex

from infoprune.backends import DEPLOYED
from infoprune.runs.records import EXPORTS, OWN_TASK, Accuracy

from .choice import Choice


def next_step(choice: Choice, accuracy: Accuracy, has_collapsed: bool) -> tuple[str, str]:
    if not has_collapsed:
        command, file = _to_ship(choice)
        return command, f"{file}, if you accept that loss" if accuracy == "fails" else file
    other = choice.again(max_drop=choice.limit)
    if other.stage == choice.stage or not (other.is_changed and other.is_allowed):
        return shlex.join(["infoprune", "inspect", str(choice.folder.path)]), "nothing from this run"
    command, file = _to_ship(other)
    return command, f"{file}. That is stage {other.stage}, which the curve puts within the limit"


def _to_ship(choice: Choice) -> tuple[str, str]:
    folder, end, run = choice.folder, choice.end, choice.run
    path, place, source = str(folder.path), folder.stage_path(end.stage), run.architecture.source
    is_own_code = not source or (":" in source and not source.startswith(("hf:", "timm:")))
    is_result = end.stage == folder.result_stage()
    if run.task == OWN_TASK or folder.manifest(0).timings.get(EXPORTS) == 0:
        words = [repr(path), *([] if is_result else [str(end.stage)]), *["model=your_model"] * is_own_code]
        part = ", which holds the model's dense part" if run.architecture.whole_inputs else ""
        file = (
            f"{place / end.file}{part}"
            if end.file
            else f"{place / 'model.safetensors'}, which that call opens"
        )
        return f"infoprune.load({', '.join(words)}), in Python", file
    name = end.file or ("model" if run.generation else f"model.{DEPLOYED}")
    words = ["infoprune", "export", path, *([] if is_result else ["--stage", str(end.stage)]), "--to", name]
    words += ["--format", "hf"] * (name == "model")
    words += ["--architecture", source or "FILE.py:FACTORY"] * is_own_code
    return shlex.join(words), str(place / name) if end.file else f"{name}, which that command writes"
