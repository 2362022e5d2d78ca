"""The processes that share a run: starting, joining and stopping them."""
