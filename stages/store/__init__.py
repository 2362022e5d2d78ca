"""The one writer of a run folder."""
