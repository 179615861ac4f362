"""Micro-batches and halving, with a GPU's own allocator running out."""

import pytest
import torch

from tests.batches.parts import Tagger, plain_loop, text_parts
from tests.parts import assert_same

SAMPLE_BYTES = 2**26


class Hungry(Tagger):
    def forward(self, input_ids, attention_mask, labels):
        device = input_ids.device
        activations = [torch.empty(SAMPLE_BYTES, dtype=torch.uint8, device=device) for _ in labels]
        output = super().forward(input_ids, attention_mask, labels)
        del activations
        return output


def leave_room_on_the_last_rank(operator):
    if operator.world_rank == operator.world_size - 1:
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(operator.device).total_memory
        room = torch.cuda.memory_reserved() + 3.5 * SAMPLE_BYTES
        torch.cuda.set_per_process_memory_fraction(room / total)


@pytest.mark.parametrize(
    "keywords",
    [
        pytest.param({"launcher": "local"}, marks=pytest.mark.gpus(1)),
        pytest.param({"num_workers": 2}, marks=pytest.mark.gpus(2)),
    ],
)
def test_a_step_that_does_not_fit_runs_again_in_halves(make_trainer, keywords):
    trainer = make_trainer(**text_parts() | {"model_creator": Hungry, "use_gpu": True} | keywords)
    trainer.train(num_steps=1)
    trainer.apply_all_operators(leave_room_on_the_last_rank)
    row, state = trainer.fit(3)[-1], trainer.state_dict()
    model, loss = plain_loop(epochs=3)
    assert state["micro_batches"]["found"].keys() == {"train", "validate"}
    assert_same(state["models"][0], model.state_dict(), 1e-4)
    assert row["train_loss"] == pytest.approx(loss, rel=1e-4)
    assert row["peak_memory_gb"] > 3 * SAMPLE_BYTES / 1e9
