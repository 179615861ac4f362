"""Ready-made creators, to run and to copy."""
