"""Runnable scripts. Start them from the repository's root: ``python -m integration.train``."""
