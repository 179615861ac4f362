"""Train on Ray Datasets, which are split among the workers as they stream.

python -m integration.ray_data
"""

from typing import Any

import numpy as np
import ray.data

from creators import digits, keywords_of
from distrain import BATCH_SIZE, TorchTrainer

NUM_BLOCKS = 8  # workers get whole blocks, so there should be several for each


def data_creator(config: dict[str, Any]) -> tuple[ray.data.Dataset, ...]:
    def as_dataset(loader: Any) -> ray.data.Dataset:
        columns = (np.array_split(tensor.numpy(), NUM_BLOCKS) for tensor in loader.dataset.tensors)
        blocks = [
            {"pixels": pixels, "label": label} for pixels, label in zip(*columns, strict=True)
        ]
        return ray.data.range(NUM_BLOCKS, override_num_blocks=NUM_BLOCKS).map_batches(
            lambda batch: blocks[batch["id"][0]], batch_size=1
        )

    return tuple(map(as_dataset, digits.data_creator({})))


def main() -> None:
    keywords: dict[str, Any] = keywords_of("digits") | {"data_creator": data_creator}
    with TorchTrainer(**keywords, config={BATCH_SIZE: 64}, num_workers=2) as trainer:
        trainer.fit(3)


if __name__ == "__main__":
    main()
