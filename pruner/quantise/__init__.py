"""Fewer bits for each weight: int8 for speed, and powers of two for hardware without multipliers."""
