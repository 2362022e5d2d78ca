"""Causal language models. A cut gives the stock architecture again, and work goes one layer at a time."""
