"""A run's model in forms that need no infoprune."""
