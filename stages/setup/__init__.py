"""From settings to a model, data and a target. Bad input is refused here, before anything is written."""
