"""`infoprune report`."""

from argparse import Namespace

from ..report.page import write_report
from ..store.folder import RunFolder


def main(arguments: Namespace) -> None:
    print(write_report(RunFolder(arguments.folder)))
