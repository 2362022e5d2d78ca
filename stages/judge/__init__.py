"""Judging a result: how sure its figures are, whether it is broken, and the verdict. Needs no torch."""
