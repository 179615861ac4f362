"""Long runs and timings."""
