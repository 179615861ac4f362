"""Train, resume and mutate each optimizer and scheduler of timm and pytorch_optimizer.

pip install --no-deps timm pytorch_optimizer
python -m release_tests.models.optimizers [NAME ...]
"""

import collections
import importlib
import importlib.util
import sys
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from distrain import DistrainError, TorchTrainer, WorkerError
from distrain.distributed.rng import derive, seed_globals

NUM_STEPS, STOP, LR, NEW_LR = 14, 7, 0.01, 0.004
_INPUTS = torch.randn(NUM_STEPS, 8, 4, generator=torch.Generator().manual_seed(1))
BATCHES = [(inputs, inputs.flip(1).tanh()) for inputs in _INPUTS]


class Case(NamedTuple):
    name: str
    optimizer: Callable[[nn.Module, float], Any]
    scheduler: Callable[[Any, float], Any] | None = None


def make_model(_: Any = None) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def import_timm(name: str) -> Any:
    """timm's own __init__ and its models need torchvision, and these packages do not."""
    if "timm" not in sys.modules:
        spec: Any = importlib.util.find_spec("timm")
        sys.modules["timm"] = importlib.util.module_from_spec(spec)
        sys.modules["timm.models"] = types.ModuleType("timm.models")
        vars(sys.modules["timm.models"])["group_parameters"] = None
    return importlib.import_module(f"timm.{name}")


def cases() -> Iterator[Case]:
    optim, timm = import_timm("optim"), import_timm("scheduler")
    package: Any = importlib.import_module("pytorch_optimizer")

    def from_timm(name: str, model: nn.Module, lr: float) -> Any:
        return optim.create_optimizer_v2(model, name, lr=lr)

    def from_package(name: str, model: nn.Module, lr: float) -> Any:
        needed = {"num_iterations": NUM_STEPS} if name == "ranger21" else {}
        return package.create_optimizer(model, name, lr=lr, **needed)

    def sgd(model: nn.Module, lr: float) -> Any:
        return torch.optim.SGD(model.parameters(), lr, momentum=0.9)

    def wrapped(name: str, model: nn.Module, lr: float) -> Any:
        return getattr(package, name)(torch.optim.AdamW(model.parameters(), lr))

    def scheduler(home: Any, name: str, options: Any, optimizer: Any, lr: float) -> Any:
        own = {key: lr if value is ... else value for key, value in options.items()}
        return getattr(home, name)(optimizer, **own)

    for name in [*optim.list_optimizers(), "lookahead_adam"]:
        yield Case(f"timm/{name}", partial(from_timm, name))
    for name in package.get_supported_optimizers():
        yield Case(f"pytorch_optimizer/{name}", partial(from_package, name))
    for name in ("Lookahead", "OrthoGrad", "TRAC"):
        yield Case(f"pytorch_optimizer/{name}(AdamW)", partial(wrapped, name))
    warm = {"t_max": 20, "max_lr": ..., "warmup_steps": 3}  # `...` stands for the learning rate
    options: dict[str, Any] = {
        "CosineLRScheduler": {"t_initial": 10, "warmup_t": 3, "t_in_epochs": False},
        "MultiStepLRScheduler": {"decay_t": [4, 9], "decay_rate": 0.5},
        "PlateauLRScheduler": {"patience_t": 2, "decay_rate": 0.5},
        "PolyLRScheduler": {"t_initial": 20, "noise_range_t": 5},
        "StepLRScheduler": {"decay_t": 3, "decay_rate": 0.5},
        "TanhLRScheduler": {"t_initial": 20},
        "WSDLRScheduler": {"t_initial": 14, "decay_t": 8, "warmup_t": 3},
        **dict.fromkeys(("CosineScheduler", "LinearScheduler", "PolyScheduler"), warm),
        "CosineAnnealingWarmupRestarts": {"first_cycle_steps": 5, "max_lr": ..., "warmup_steps": 2},
        "REXScheduler": {"total_steps": 20, "max_lr": ...},
        "get_chebyshev_schedule": {"num_epochs": 16},
        "get_wsd_schedule": {"num_warmup_steps": 3, "num_stable_steps": 3, "num_decay_steps": 10},
    }
    for name, own in options.items():
        home = timm if hasattr(timm, name) else package
        label = f"{home.__name__.partition('.')[0]}/{name}"
        yield Case(label, sgd, partial(scheduler, home, name, own))


def plain(case: Case, lr: float, changes: bool = False) -> tuple[torch.Tensor, list[Any]]:
    """A loop in torch alone, with distrain's seeds. It returns the weights and the rates."""
    seed_globals(0)
    model, rates = make_model(), []
    optimizer = case.optimizer(model, lr)
    scheduler = case.scheduler and case.scheduler(optimizer, lr)
    for step, (inputs, target) in enumerate(BATCHES):
        seed_globals(derive(0, "step", step, 0))
        if changes and step == STOP:
            set_by_hand(case, optimizer)
        rates.append(optimizer.param_groups[0].get("lr"))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), target).backward()
        optimizer.step()
        if hasattr(scheduler, "step_update"):
            timms: Any = scheduler
            (timms.step if timms.t_in_epochs else timms.step_update)(step + 1, 1.0)
        elif scheduler:
            scheduler.step()
    return flat(model), rates


def set_by_hand(case: Case, optimizer: Any) -> None:
    """Set each option and number that the constructor gives another value for the new rate."""
    with torch.random.fork_rng():
        built = [case.optimizer(make_model(), lr) for lr in (LR, NEW_LR)]
    tables = [[vars(item), item.defaults, *item.param_groups] for item in (optimizer, *built)]
    for live, old, new in zip(*tables, strict=True):
        for name, value in new.items():
            numbers = value if isinstance(value, list) else [value]
            if all(isinstance(number, float) for number in numbers) and value != old.get(name):
                live[name] = value


def flat(model: Any) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def trainer_for(case: Case, lr: float) -> TorchTrainer:
    schedule = case.scheduler
    return TorchTrainer(
        model_creator=make_model,
        data_creator=lambda _: BATCHES,
        optimizer_creator=lambda model, config: case.optimizer(model, config["lr"]),
        scheduler_creator=(lambda o, config: schedule(o, config["lr"])) if schedule else None,
        scheduler_step_freq="manual" if "Plateau" in case.name else "batch",
        loss_creator=nn.MSELoss,
        config={"lr": lr},
        seed=0,
        use_gpu=False,
        use_tqdm=False,
        fast_paths=False,
    )


def first_fault(case: Case, folder: str) -> str | None:
    def run(trainer: TorchTrainer, num_steps: int) -> tuple[torch.Tensor, list[Any]]:
        rates = []
        for _ in range(num_steps):
            rates.append(trainer.train(num_steps=1)["lr"])
            if "Plateau" in case.name:
                trainer.update_scheduler(1.0)
        return flat(trainer.get_model()), rates

    expected, (changed, new_rates) = plain(case, LR)[0], plain(case, NEW_LR)
    with trainer_for(case, LR) as whole, trainer_for(case, LR) as other:
        other.reconfigure({"lr": NEW_LR})
        if not torch.equal(run(other, NUM_STEPS)[0], changed):
            return "a change before the first step differs from a run begun with it"
        run(whole, STOP)
        state = whole.state_dict()
        if not torch.equal(run(whole, NUM_STEPS - STOP)[0], expected):
            return "it trains unlike a plain loop"
        whole.load_state_dict(state)
        if not torch.equal(run(whole, NUM_STEPS - STOP)[0], expected):
            return "going back to a state differs"
        whole.load_state_dict(state)
        whole.reconfigure({"lr": NEW_LR})
        weights, rates = run(whole, NUM_STEPS - STOP)
        if case.scheduler and rates != new_rates[STOP:]:
            return "after a change, the rates are not those of a run begun with it"
        by_hand = plain(case, LR, changes=True)[0]
        if torch.equal(weights, expected) and not torch.equal(changed, expected):
            return "a change has no effect"
        if not case.scheduler and not torch.equal(weights, by_hand):
            return "a change differs from one made by hand"
        whole.load_state_dict(state)
        path = whole.save(f"{folder}/run.pt")
    with trainer_for(case, LR) as resumed:
        resumed.load(path)
        is_exact = torch.equal(run(resumed, NUM_STEPS - STOP)[0], expected)
    return None if is_exact else "a resumed run differs"


def judge(case: Case, folder: str) -> tuple[str, str]:
    try:
        once, again = plain(case, LR)[0], plain(case, LR)[0]
    except Exception as error:  # it needs a closure, a Hessian, a GPU or another package
        return "no plain loop", f"{type(error).__name__}: {error}"
    if not torch.equal(once, again):
        return "no plain loop", "it diverges, or does not repeat itself"
    try:
        fault = first_fault(case, folder)
    except WorkerError as error:
        return "wrong", repr(error.__cause__)
    except DistrainError as error:
        return "refused by name", str(error)
    return ("wrong", fault) if fault else ("pass", "")


def main() -> None:
    counts: collections.Counter[str] = collections.Counter()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for case in cases():
            if not sys.argv[1:] or case.name.partition("/")[2] in sys.argv[1:]:
                verdict, reason = judge(case, folder)
                counts[verdict] += 1
                if reason:
                    print(f"{case.name}: {verdict}: {reason[:170]}", flush=True)
    print(dict(counts))
    raise SystemExit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
