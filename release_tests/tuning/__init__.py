"""How well and how fast sweeps find a model. docs/measurements.md has the results."""
