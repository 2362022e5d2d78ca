"""Settings: their definitions, and their forms as flags, TOML and JSON."""
