"""Optimisations that change no result, each with the conditions under which it is safe."""
