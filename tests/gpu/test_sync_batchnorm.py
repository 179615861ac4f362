"""SyncBatchNorm under an operator that calls ``loss.backward()`` itself."""

import pytest

from distrain import BATCH_SIZE
from tests.gpu.parts import on
from tests.parts import PlainBackward, PlainLoop, assert_trained_like


@on("two")
@pytest.mark.parametrize("size", [41, 39], ids=["3 + 2", "a dummy batch"])
def test_a_plain_backward_is_exact_with_uneven_shares(make_trainer, place, size):
    config = {"size": size, BATCH_SIZE: 12, "batch_norm": True}
    trainer = make_trainer(
        **place, sync_batchnorm=True, config=config, training_operator_cls=PlainBackward
    )
    plain = PlainLoop(config)
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)
