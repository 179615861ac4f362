"""Apart from the tests, since each worker would take seconds to import their libraries."""

import torch

from distrain import TrainingOperator


class Notes(TrainingOperator):
    """Reports the samples that count, by batch."""

    def train_epoch(self, iterator, info):
        self.seen = []
        return super().train_epoch(iterator, info)

    def train_batch(self, batch, batch_info):
        is_own = self._distrain_step.batch.num_samples > 0
        self.seen.append(torch.as_tensor(batch).tolist() if is_own else [])
