"""Record the learning curves that ``replay`` feeds to the schedulers.

python -m release_tests.tuning.record

Each task trains configs that are drawn from its space, all to the end. It takes 5 CPU-minutes.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distrain import TorchTrainer
from release_tests.tuning.tasks import TASKS, Task

CURVES = Path(__file__).with_name("curves.jsonl")
NUM_CONFIGS, NUM_ITERATIONS, STEPS_PER_ITERATION = 100, 27, 10


def curve(task: Task, config: dict[str, float]) -> dict[str, Any]:
    """The validation score after each iteration, and the test score wherever that is a record.

    Both are None once it has diverged. All configs share a seed, as a sweep's trials do.
    """
    sign, lowest = 1 if task.mode == "min" else -1, math.inf
    validation: list[float | None] = []
    test: list[float | None] = []
    with TorchTrainer(
        model_creator=task.model_creator,
        data_creator=task.data_creator,
        optimizer_creator=task.optimizer,
        loss_creator=task.loss,
        config=config,
        use_gpu=False,
        use_tqdm=False,
        seed=0,
    ) as trainer:
        for _ in range(NUM_ITERATIONS):
            left = STEPS_PER_ITERATION
            while left:
                left -= trainer.train(left)["batch_count"]
            value = round(trainer.validate()[task.metric], 5)
            if not math.isfinite(value):
                break
            is_record, lowest = sign * value < lowest, min(sign * value, lowest)
            score = task.score_of(trainer.get_model(), task.splits()[2]) if is_record else None
            validation.append(value)
            test.append(score and round(score, 4))
    rest = [None] * (NUM_ITERATIONS - len(validation))
    return {"validation": validation + rest, "test": test + rest}


def main() -> None:
    torch.set_num_threads(1)
    with CURVES.open("w") as file:
        for name, task in TASKS.items():
            generator = np.random.default_rng(0)
            for _ in range(NUM_CONFIGS):
                draws = {key: d.sample(random_state=generator) for key, d in task.space.items()}
                config = {key: float(f"{value:.3g}") for key, value in draws.items()}
                row = {"task": name, "mode": task.mode, "config": config} | curve(task, config)
                print(json.dumps(row, separators=(",", ":")), file=file, flush=True)


if __name__ == "__main__":
    main()
