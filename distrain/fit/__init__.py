"""`TorchTrainer.fit`: its loop, its run folder and its signal handling."""
