import pytest
import torch

from distrain import BATCH_SIZE, ArgumentError
from tests import parts
from tests.parts import PlainLoop, assert_same, assert_trained_like, learned


def streams(config):
    """Blocks of uneven sizes. The validation data is one block, so one worker gets none of it."""
    import ray.data

    def stream(dataset, sizes):
        blocks = list(zip(*(tensor.split(sizes) for tensor in dataset.tensors), strict=True))
        blocks = [{"label": y.numpy(), "x": x.double().numpy()} for x, y in blocks]
        numbers = ray.data.range(len(blocks), override_num_blocks=len(blocks))
        return numbers.map_batches(lambda batch: blocks[batch["id"][0]], batch_size=1)

    return stream(parts.dataset(101), config["blocks"]), stream(parts.dataset(20, seed=1), [20])


def test_two_workers_use_each_row_once_and_resume_exactly(cluster, make_trainer):
    trainer = make_trainer(
        data_creator=streams,
        config={BATCH_SIZE: 12, "blocks": [50, 7, 44]},
        num_workers=2,
        launcher="ray",
    )
    first = trainer.train(3)
    state = trainer.state_dict()
    assert first["num_samples"] + trainer.train()["num_samples"] == 101
    whole = trainer.state_dict()

    inputs, target = parts.dataset(101).tensors
    shards = torch.arange(50).split(6), torch.arange(50, 101).split(6)
    plain = PlainLoop()
    plain.train((inputs[rows], target[rows]) for rows in map(torch.cat, zip(*shards, strict=True)))
    assert_trained_like(trainer, plain.model)

    inputs, target = parts.dataset(20, seed=1).tensors
    expected = plain.criterion(plain.model(inputs), target).item()
    for _ in range(2):
        result = trainer.validate()
        assert (result["num_samples"], result["val_loss"]) == (
            20,
            pytest.approx(expected, abs=1e-5),
        )
    trainer.load_state_dict(state)
    trainer.train()
    assert_same(learned(trainer.state_dict()), learned(whole))


@pytest.mark.slow
def test_a_worker_without_rows_stands_in_and_one_worker_gives_the_same(cluster, make_trainer):
    for num_workers, launcher in ((2, "ray"), (1, "auto")):
        config = {BATCH_SIZE: 12 * num_workers, "blocks": [101]}
        trainer = make_trainer(
            data_creator=streams, config=config, num_workers=num_workers, launcher=launcher
        )
        plain = PlainLoop()
        for _ in range(2):
            assert trainer.train()["num_samples"] == 101
            plain.train()
        assert_trained_like(trainer, plain.model)


def test_a_missing_batch_size_is_named(cluster, make_trainer):
    with pytest.raises(ArgumentError, match="BATCH_SIZE"):
        make_trainer(data_creator=streams, config={"blocks": [101]})
