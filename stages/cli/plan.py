"""`infoprune plan`."""

import json
import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from ..config.parsing import configured
from ..console import is_first_worker, table
from ..pacing.outlook import Outlook
from ..pacing.progress import in_words
from ..session import look_ahead
from ..store.folder import RunFolder


def main(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # The user's model may print.
        found = look_ahead(configured(arguments.settings, arguments.config))
    if is_first_worker():
        print(json.dumps(asdict(found)) if arguments.json else _in_words(found))


def _in_words(found: Outlook) -> str:
    run = RunFolder(found.folder).run()
    rows = [(f"{each.speedup:.2f}×", f"{each.loss:#.3g}", each.moves) for each in found.options]
    form = f", in {kind}" if run.config["quantize"] == (kind := run.quantisation) else ""
    unit = "a layer" if run.generation else "a residual block, or a transformer's attention or MLP"
    lines = [
        f"Timed in {run.clock}, at a batch of {run.config['latency_batch']}{form}:",
        table(("speed-up", "price", "moves"), rows, left=(2,))
        if rows
        else "No move makes this model faster.",
        "",
        f"A unit is {unit}. The price compares the rows:",
        "it is the information lost before retraining, and only a run shows what comes back.",
    ]
    if aim := run.config["speedup"]:
        lines.append(
            f"--speedup {aim:g} is within reach."
            if any(each.speedup >= aim for each in found.options)
            else f"None of these reaches --speedup {aim:g}. The run refuses it at once if no cut does."
        )
    if found.is_provisional:
        lines.append(
            "Stage 0 will train the model first, so the run may choose other moves for the same speed."
        )
    if found.int8_alone:
        lines.append(f"{kind} alone gives {found.int8_alone:.2f}× when served: --remove 0 --quantize {kind}")
    lines.append(f"With these settings, the run would take about {in_words(60 * found.minutes)} here.")
    lines.append(
        f"Start it, also with another target or --minutes: infoprune resume {shlex.quote(found.folder)}"
    )
    return "\n".join(lines)
