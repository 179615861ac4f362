"""Read a ``ray.train.ScalingConfig`` as the trainer's own keywords."""

from typing import Any, NamedTuple

from distrain.errors import ArgumentError

_UNSUPPORTED = ("use_tpu", "topology", "label_selector", "bundle_label_selector")
_DEFAULTS = {
    "num_workers": 1,
    "num_cpus_per_worker": 1,
    "use_gpu": "auto",
    "num_gpus_per_worker": None,
}


class Placement(NamedTuple):
    """What only a ScalingConfig can say."""

    strategy: str = "PACK"
    resources: tuple[tuple[str, float], ...] = ()  # of each worker, beside CPUs and GPUs


def keywords_from(scaling: Any, given: dict[str, Any]) -> dict[str, Any]:
    if not all(hasattr(scaling, name) for name in ("num_workers", "resources_per_worker")):
        raise ArgumentError(f"scaling_config must be a ray.train.ScalingConfig, not {scaling!r}.")
    for name, default in _DEFAULTS.items():
        if given.get(name, default) != default:
            raise ArgumentError(f"scaling_config takes the place of {name}. Pass only one of them.")
    for name in _UNSUPPORTED:
        if getattr(scaling, name, None):
            raise ArgumentError(
                f"scaling_config's {name} is not supported. as_train_loop takes it."
            )
    resources = dict(scaling.resources_per_worker or {})
    cpus, gpus = resources.pop("CPU", 0) or 1, resources.pop("GPU", None)
    if scaling.accelerator_type:
        resources[f"accelerator_type:{scaling.accelerator_type}"] = 0.001
    return {
        "num_workers": scaling.num_workers,
        "num_cpus_per_worker": cpus,
        "use_gpu": bool(scaling.use_gpu),
        "num_gpus_per_worker": gpus,
        "placement": Placement(
            scaling.placement_strategy,
            tuple((name, float(amount)) for name, amount in resources.items() if amount),
        ),
    }
