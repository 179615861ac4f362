"""Run a sweep on Ray Tune, or one config with ``fit``."""
