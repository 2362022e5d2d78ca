"""Texts: their tables, and their tokens."""
