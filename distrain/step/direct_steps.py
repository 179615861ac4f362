"""An ``optimizer.step()`` that is not distrain's: an operator's own, or one with a closure."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from distrain.context import WorkerContext
from distrain.errors import ArgumentError
from distrain.optimizers import StepHooks, needs_closure, parameters_of, zero_grad
from distrain.step.transaction import StepTransaction

if TYPE_CHECKING:
    from distrain.step.update import Updater


class DirectSteps:
    """Owns the optimizers' step hooks, which sync, check and count such a step."""

    def __init__(
        self,
        context: WorkerContext,
        updater: "Updater",
        transaction: StepTransaction,
        optimizers: Sequence[Optimizer],
    ) -> None:
        self._context, self._updater, self._transaction = context, updater, transaction
        self.needs_closure = any(map(needs_closure, optimizers))
        self._hooks = [StepHooks(item, self._before, self._after) for item in optimizers]
        self._backup: _Backup | None = None
        self._is_vetoed = self.has_own_scaler = False

    def guard(self, held: Sequence[Optimizer]) -> None:
        """An operator's own optimizers, too, must update all shards or none. Collective."""
        transaction = self._transaction

        def agree(*_: Any) -> None:
            transaction.strategy.agree_on_update(None)

        guarded = transaction.strategy.needing_agreement(held)
        self._hooks += [StepHooks(optimizer, agree, lambda *_: None) for optimizer in guarded]

    def step_with_closure(self, optimizers: Sequence[Optimizer], closure: Any) -> None:
        self._refuse_with_closure(["another optimizer"] * (len(optimizers) > 1) + self._bypassed())
        optimizers[0].step(closure)
        zero_grad(optimizers)

    def undo_unfinished(self) -> None:
        """A step with a closure may fail between two evaluations."""
        backup, self._backup = self._backup, None
        if backup is not None:
            backup.restore()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        vars(self).pop("_updater", None)  # a cycle, which would keep the model's memory

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        updater, transaction = self._updater, self._transaction
        if updater.is_stepping:
            return None
        self._check_settings()
        closure = keywords.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure) and self.needs_closure and transaction.batch.local is not None:
            self._backup = _Backup(optimizer)
        if updater.is_evaluating:
            return None
        parameters, strategy = parameters_of([optimizer]), transaction.strategy
        if updater.ema is not None:
            updater.ema.prepare(parameters)
        if callable(closure):
            closure = self._checked(closure, optimizer)
            if "closure" in keywords:
                return args, keywords | {"closure": closure}
            return (args[0], closure, *args[2:]), keywords
        strategy.sync_changed_gradients(parameters)
        is_allowed = updater.monitor.allows_update(strategy, parameters, transaction.step_number)
        strategy.agree_on_update([optimizer] * is_allowed)
        self._prepare_gradients(optimizer, is_allowed)
        updater.is_half_applied = is_allowed
        return None

    def _prepare_gradients(self, optimizer: Optimizer, is_allowed: bool) -> None:
        self._is_vetoed = not is_allowed
        if self._is_vetoed:  # a hook cannot cancel the step, but it leaves it nothing to do
            zero_grad([optimizer])
        elif (max_norm := self._context.settings.clip_grad_norm) is not None:
            self._transaction.strategy.clip_grad_norm(parameters_of([optimizer]), max_norm)

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        updater = self._updater
        if self._backup is not None and not (updater.is_evaluating or self._is_sound(optimizer)):
            self._updater.monitor.on_bad_update(self._transaction.strategy, self._step_number)
            self._is_vetoed = self._context.settings.on_nan == "skip"
            if self._is_vetoed:
                self.undo_unfinished()
        is_vetoed, self._is_vetoed, self._backup = self._is_vetoed, False, None
        if is_vetoed:
            updater.note_skip([optimizer])
            return
        updater.note_update(optimizer)
        if not (updater.is_stepping or updater.is_evaluating):
            updater.count_update([optimizer])

    def _checked(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """A line search may come by values that are not finite, so only its outcome is judged."""
        strategy = self._transaction.strategy
        synced = strategy.global_closure(closure, optimizer)
        if needs_closure(optimizer):
            self._refuse_with_closure(self._bypassed())
            return synced

        def checked() -> Any:
            loss, parameters = synced(), parameters_of([optimizer])
            is_allowed = self._updater.monitor.allows_update(
                strategy, parameters, self._step_number
            )
            self._prepare_gradients(optimizer, is_allowed)
            return loss

        return checked

    @property
    def _step_number(self) -> int:
        return self._transaction.step_number

    @staticmethod
    def _is_sound(optimizer: Optimizer) -> bool:
        return all(parameter.isfinite().all() for parameter in parameters_of([optimizer]))

    @staticmethod
    def _refuse_with_closure(conflicts: list[str]) -> None:
        if conflicts:
            raise ArgumentError(
                "An optimizer whose step needs a closure, such as LBFGS, cannot be combined with "
                f"{' or '.join(conflicts)}."
            )

    def _check_settings(self) -> None:
        if self._updater.precision.are_gradients_scaled or self._transaction.batch.awaits_step:
            raise ArgumentError(
                "With fp16, accumulate_batches or micro_batch_size, self.backward(loss) leaves "
                "gradients that are not ready for use. Call self.step(optimizer) in place of "
                "optimizer.step()."
            )
        if self._transaction.accumulates and (batch := self._transaction.batch).local is not None:
            keyword = "micro_batch_size" if batch.is_micro_batch else "accumulate_batches"
            raise ArgumentError(
                f"The operator calls optimizer.step() itself, so {keyword} would have no "
                "effect on the update. Call self.backward(loss) and self.step(optimizer)."
            )
        if self._updater.precision.has_trained_in_fp16 and not self.has_own_scaler:
            raise ArgumentError(
                "The operator calls optimizer.step() itself, so nothing scales the loss, and fp16 "
                "would round small gradients to 0. Call self.backward(loss) and "
                "self.step(optimizer), or make a GradScaler of your own in setup."
            )

    def _bypassed(self) -> list[str]:
        settings = self._context.settings
        is_on = {
            "fp16's loss scaling": settings.precision_name == "fp16",
            "accumulate_batches": settings.accumulate_batches > 1,
            "clip_grad_norm": settings.clip_grad_norm is not None,
        }
        return [name for name in is_on if is_on[name]]


class _Backup:
    """Owns a copy of what an optimizer changes."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = [(p, p.detach().clone()) for p in parameters_of([optimizer])]
        self._state = copy.deepcopy(optimizer.state_dict())

    def restore(self) -> None:
        for parameter, saved in self._weights:
            parameter.detach().copy_(saved)
        self._optimizer.load_state_dict(self._state)
