"""distrain beside stock DDP and the other trainers. docs/performance.md gives the method."""
