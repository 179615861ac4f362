"""From the loaders that data_creator returns to each worker's share of each global batch."""
