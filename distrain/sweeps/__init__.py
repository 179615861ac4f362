"""From a sweep file to the best model. docs/sweeps.md describes the file and the folder."""
