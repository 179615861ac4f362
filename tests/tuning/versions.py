"""What differs between the versions of Ray that distrain admits."""

import inspect
import tempfile
from unittest.mock import Mock

import pytest
from ray import tune
from ray.tune.schedulers import pb2

needs_pb2 = pytest.mark.skipif(
    getattr(pb2, "GPy", True) is None, reason="Before Ray 2.53, PB2 needs GPy"
)


def trial_by_hand(trainable, config):
    """As Tune builds it. An older Ray would give it a logger that ``reset`` leaves closed."""
    if "logger_creator" not in inspect.signature(tune.Trainable).parameters:
        return trainable(config)
    return trainable(config, logger_creator=lambda _: Mock(logdir=tempfile.mkdtemp()))
