"""State goes by name, and holds all that training has changed."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

from distrain import CheckpointError, RunError, TrainingOperator
from distrain.checkpoint.snapshot import snapshot
from distrain.trainer import controller_of
from distrain.worker import Worker
from tests import parts
from tests.parts import PlainLoop, assert_same, assert_trained_like
from tests.test_formats import FIXTURES, FORMAT_1


def in_order(*order):
    def make(model, config):
        parameters = list(model.parameters())
        return torch.optim.SGD([parameters[i] for i in order], lr=0.1, momentum=0.9)

    return make


def resumed(make_trainer, source, tmp_path, **keywords):
    target = make_trainer(**keywords)
    target.load(source.save(tmp_path / "run.pt"))
    return target


def test_moments_follow_their_parameters_into_another_order(make_trainer, tmp_path):
    source, plain = make_trainer(optimizer_creator=in_order(2, 0, 3, 1)), PlainLoop()
    source.train(), plain.train()
    target = resumed(make_trainer, source, tmp_path, optimizer_creator=in_order(1, 3, 0, 2))
    target.train(), plain.train()
    assert_trained_like(target, plain.model)


def test_a_file_without_names_gets_a_shape_check(make_trainer):
    trainer = make_trainer(**FORMAT_1, optimizer_creator=in_order(2, 3, 0, 1))
    with pytest.raises(CheckpointError, match=r"`momentum_buffer` fits .* another order"):
        trainer.load(FIXTURES / "format-1.pt")


def test_no_fused_kernel_gets_a_moment_of_another_shape(make_trainer):
    def shrink(operator):
        operator.optimizer.state[operator.model[0].bias]["momentum_buffer"] = torch.zeros(2)

    trainer = make_trainer()
    trainer.train(num_steps=1)
    trainer.apply_all_operators(shrink)
    with pytest.raises(RunError, match="size"):
        trainer.train(num_steps=1)


def half_frozen(config):
    model = parts.model_creator(config)
    model[0].requires_grad_(False)
    return model


def thaw(holder):
    holder.model[0].requires_grad_(True)
    holder.optimizer.add_param_group({"params": list(holder.model[0].parameters())})


THAWING = {
    "model_creator": half_frozen,
    "optimizer_creator": lambda model, config: parts.optimizer_creator(model[4], config),
}


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_thawed_layer_and_its_group_are_state(make_trainer, tmp_path, num_workers):
    source, plain = make_trainer(**THAWING), PlainLoop(make_model=half_frozen)
    plain.optimizer = parts.optimizer_creator(plain.model[4], {})
    source.train(), plain.train()
    before = source.state_dict()
    source.apply_all_operators(thaw), thaw(plain)
    source.train(), plain.train()
    target = resumed(make_trainer, source, tmp_path, **THAWING, num_workers=num_workers)
    target.reconfigure({"lr": 0.03})
    for group in plain.optimizer.param_groups:
        group["lr"] = 0.03
    target.train(), plain.train()
    assert_trained_like(target, plain.model)
    source.load_state_dict(before)
    assert source.apply_all_operators(
        lambda o: (o.model[0].weight.requires_grad, len(o.optimizer.param_groups))
    ) == [(False, 1)]


def test_format_2_goes_on_like_a_plain_loop(make_trainer):
    """format-2.pt holds a frozen epoch and a thawed one."""
    trainer, plain = make_trainer(**THAWING), PlainLoop(make_model=half_frozen)
    plain.optimizer = parts.optimizer_creator(plain.model[4], {})
    trainer.load(FIXTURES / "format-2.pt")
    trainer.train(), plain.train(), thaw(plain), plain.train(), plain.train()
    assert_trained_like(trainer, plain.model)


class OneRankEach(torch.optim.SGD):
    """As in Muon, each rank updates some of the parameters, and sends them to the others."""

    @torch.no_grad()
    def step(self):
        parameters, size = self.param_groups[0]["params"], dist.get_world_size()
        for index, parameter in enumerate(parameters):
            if index % size != dist.get_rank():
                parameter.grad = None
        super().step()
        for index, parameter in enumerate(parameters):
            dist.broadcast(parameter, index % size)


def zero(model, config):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)


@pytest.mark.filterwarnings("ignore:Worker . died")
@pytest.mark.parametrize(
    "make", [zero, lambda model, _: OneRankEach(model.parameters(), lr=0.1, momentum=0.9)]
)
def test_state_that_differs_by_rank_is_saved_by_rank(make_trainer, tmp_path, make):
    trainer, plain = make_trainer(optimizer_creator=make, num_workers=2), PlainLoop()
    trainer.train(num_steps=3)
    path = trainer.save(tmp_path / "run.pt")
    os.kill(trainer.apply_all_workers(os.getpid)[1], signal.SIGKILL)
    with pytest.warns(UserWarning, match="another state on each worker"), pytest.raises(RunError):
        trainer.train()
    trainer.load(path)
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)
    with pytest.raises(CheckpointError, match="each of 2 workers"):
        make_trainer(optimizer_creator=make, num_workers=3).load(path)


class WithHead(TrainingOperator):
    def setup(self, config):
        self.head = nn.Linear(3, 3)
        self.for_head = torch.optim.Adam(self.head.parameters(), config.get("head_lr", 0.01))
        self.decay = lr_scheduler.ExponentialLR(self.for_head, 0.9)

    def train_batch(self, batch, batch_info):
        self.criterion(self.head(self.model(batch[0])), batch[1]).backward()
        for optimizer in (self.optimizer, self.for_head):
            optimizer.step(), optimizer.zero_grad()
        self.decay.step()


def test_what_an_operator_holds_is_saved_and_takes_a_change(make_trainer, tmp_path):
    source, plain = make_trainer(training_operator_cls=WithHead), PlainLoop()
    WithHead.setup(plain, {})
    plain.head.load_state_dict(*source.apply_all_operators(lambda o: o.head.state_dict()))
    source.train()
    target = resumed(make_trainer, source, tmp_path, training_operator_cls=WithHead)
    target.reconfigure({"head_lr": 0.02})
    target.train()
    for factor in (2, 1):
        for batch in parts.data_creator({})[0]:
            WithHead.train_batch(plain, batch, {})
        plain.for_head.param_groups[0]["lr"] *= factor
    assert_trained_like(target, plain.model)


def test_compiled_submodules_have_plain_keys(make_trainer):
    def compiled(config):
        model = parts.model_creator(config)
        model[0] = torch.compile(model[0], backend="eager")
        return model

    wrapped, bare = make_trainer(model_creator=compiled, seed=1), make_trainer()
    bare.train()
    state = bare.state_dict()
    wrapped.load_state_dict(state)
    assert_same(wrapped.state_dict()["models"], state["models"])
    prefixed = [wrapped.get_model().state_dict()]
    assert "0._orig_mod.weight" in prefixed[0]
    bare.train()
    bare.load_state_dict(state | {"models": prefixed})
    assert_same(bare.state_dict()["models"], state["models"])


def test_tensor_subclasses_of_one_shape_stay_apart():
    class Wrapped(torch.Tensor):
        def data_ptr(self):
            return 0

    copies = snapshot([torch.full((2,), value).as_subclass(Wrapped) for value in (1.0, 2.0)])
    assert [copy.tolist() for copy in copies] == [[1, 1], [2, 2]]


@pytest.mark.filterwarnings("ignore:Worker . died")
def test_a_load_is_not_undone_by_an_earlier_half_finished_step(make_trainer):
    class Fails(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.criterion(self.model(batch[0]), batch[1]).backward()
            self.optimizers[0].step()
            assert self.global_step < 3, "between two updates"
            self.optimizers[1].step(), self.model.zero_grad()

    trainer = make_trainer(
        optimizer_creator=lambda m, c: [parts.optimizer_creator(m[i], c) for i in (0, 4)],
        training_operator_cls=Fails,
        num_workers=2,
    )
    start = trainer.state_dict()
    trainer.train(num_steps=2)
    with pytest.raises(RunError, match="between two updates"):
        trainer.train()
    trainer.load_state_dict(start)
    os.kill(trainer.apply_all_workers(os.getpid)[1], signal.SIGKILL)
    trainer.validate()
    assert_same(trainer.state_dict()["models"], start["models"])


def test_a_load_is_linear_in_the_tensors(make_trainer):
    def calls_to_load(num_layers):
        trainer = make_trainer(
            model_creator=lambda _: nn.Sequential(*(nn.Linear(8, 8) for _ in range(num_layers)))
        )
        trainer.train(num_steps=1)
        state, calls = trainer.state_dict(), []
        trainer.train(num_steps=1)
        sys.setprofile(lambda *_: calls.append(None))
        try:
            trainer.load_state_dict(state)
        finally:
            sys.setprofile(None)
        assert_same(parts.learned(trainer.state_dict()), parts.learned(state))
        return len(calls)

    assert calls_to_load(520) < 2.1 * calls_to_load(260)


@pytest.mark.parametrize("has_collective", [False, True])
def test_a_survivor_keeps_its_tensors(make_trainer, has_collective):
    def make_model(config):
        if has_collective:  # which a new worker cannot run alone
            dist.barrier()
        return parts.model_creator(config)

    def addresses(operator):
        weight = operator.model[0].weight
        return weight.data_ptr(), operator.optimizer.state[weight]["momentum_buffer"].data_ptr()

    trainer, plain = make_trainer(model_creator=make_model, num_workers=2), PlainLoop()
    trainer.train(num_steps=3)
    before = trainer.apply_all_operators(addresses)[1]
    os.kill(trainer.apply_all_workers(os.getpid)[0], signal.SIGKILL)
    with pytest.warns(UserWarning, match="Worker 0 died"):
        trainer.train(), plain.train()
    assert trainer.apply_all_operators(addresses)[1][has_collective:] == before[has_collective:]
    assert_trained_like(trainer, plain.model)


def test_a_process_that_writes_no_file_copies_no_weights(make_trainer, tmp_path, monkeypatch):
    trainer = make_trainer()
    trainer.train(num_steps=2)
    group, commands = controller_of(trainer).group, []
    call = group.call_leader
    monkeypatch.setattr(type(group), "is_leader", False)
    monkeypatch.setattr(group, "write_once", lambda write: None)
    monkeypatch.setattr(group, "call_leader", lambda c: commands.append(c) or call(c))
    trainer.save(tmp_path / "run.pt")
    assert Worker.state_view not in commands
    assert call(Worker.state_outline)["models"] == []
