"""distrain beside stock DDP and the other trainers. docs/measurements.md gives the method."""
