"""Split the loaders that data_creator returns into each rank's part of each global batch."""
