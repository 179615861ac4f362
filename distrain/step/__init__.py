"""One rank's steps: ``loop.py`` shows one from its batches to its commit."""
