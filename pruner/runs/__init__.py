"""A run folder as it is read: its records, their checks and migrations, and its models."""
