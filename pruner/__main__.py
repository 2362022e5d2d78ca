"""`python -m infoprune`, which is also how torchrun starts an installed copy."""

import sys
from runpy import run_module

if __name__ == "__main__":
    sys.exit(run_module("infoprune.stages.cli")["main"]())
