"""`infoprune report`."""

from argparse import Namespace

from ..config.parsing import make_config
from ..report.page import write_report
from ..store.folder import RunFolder


def main(arguments: Namespace) -> None:
    folder, changed = RunFolder(arguments.folder), []
    if arguments.samples:
        from ..report.samples import changed_samples  # It needs torch.

        places = make_config(arguments.settings).flat()
        changed = changed_samples(folder, {name: places[name] for name in arguments.settings})
    print(write_report(folder, changed=changed))
