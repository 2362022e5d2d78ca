"""`infoprune report`."""

from argparse import Namespace

from ..folder import RunFolder
from ..report import write_report


def main(arguments: Namespace) -> None:
    print(write_report(RunFolder(arguments.folder)))
