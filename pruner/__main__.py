"""`python -m infoprune`, which is also how torchrun starts an installed copy."""

import sys

from infoprune.stages.cli import main

if __name__ == "__main__":
    sys.exit(main())
