"""What a config builds on one rank, and how that is replaced after a change or a failure."""
