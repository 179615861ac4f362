"""Ray Tune: the Trainable behind ``TorchTrainer.as_trainable``."""
