"""Sharding with torch's FSDP2. See docs/sharding.md."""

from distrain.parallel.fsdp.strategy import FSDPStrategy

__all__ = ["FSDPStrategy"]
