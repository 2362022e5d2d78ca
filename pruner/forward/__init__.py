"""Running a model: what goes in, what comes out, and in which mode."""
