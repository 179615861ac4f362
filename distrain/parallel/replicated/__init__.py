"""Strategies in which each rank holds the whole model."""
