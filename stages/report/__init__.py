"""What a run folder says, for the terminal and as `report.html`."""
