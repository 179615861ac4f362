"""One worker's training. Nothing here imports Ray."""
