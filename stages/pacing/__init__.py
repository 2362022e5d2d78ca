"""How long a run takes: forecasts, a budget, and the overall progress."""
