"""From a sweep file to the best model. docs/sweeps.md gives the format of file and folder."""
