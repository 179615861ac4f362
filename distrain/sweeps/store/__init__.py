"""A sweep's folder, and what its journal says."""
