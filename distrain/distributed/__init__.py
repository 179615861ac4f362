"""Collectives and random streams: what ranks must agree on."""
