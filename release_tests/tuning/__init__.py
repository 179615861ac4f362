"""How well and how fast sweeps find a model. docs/tuning.md has the results."""
