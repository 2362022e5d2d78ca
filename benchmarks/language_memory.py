"""The peak memory of a whole run on a language model, with no training, beside its float32 weights."""

import argparse
import resource
from pathlib import Path

from common import finish, flags_of, scratch
from results import record

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    options = parser.parse_args()
    flags = {"shrink": "all", "cut_params": 0.15, "epochs": 0, "round_size": 48, "val_share": 0.005}
    done = finish(
        scratch() / "run",
        model=f"hf:{options.model}",
        data=options.data,
        data_dir=scratch(),
        device="cpu",
        **flags,
    )
    peak, weights = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, 4 * done.start.params
    row = {"Model": options.model, "With": flags_of(flags), "Cut": done.cut, "Weights, GB": weights / 1e9}
    record("language_memory", row | {"Peak, GB": peak / 1e9, "Times the weights": peak / weights})
