"""Adapters for the interfaces of other trainers."""
