"""Using a run's result on new inputs."""
