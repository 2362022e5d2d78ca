"""What `summary.json` says."""

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Status, Summary


def summary_of(folder: RunFiles, status: Status, message: str | None) -> Summary:
    return Summary(status, message, folder.result_stage(), folder.results(), folder.run().metric)
