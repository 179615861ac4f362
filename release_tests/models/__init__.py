"""Other people's models and optimizers, against a plain loop."""
