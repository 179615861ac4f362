"""Meters, their reduction across workers, timers and progress."""
