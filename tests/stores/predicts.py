"""The script that test_predictions.py kills: it fits, predicts, and prints the batches it ran."""

import os
import signal
import sys

from torch.utils.data import DataLoader

from distrain import TorchTrainer, TrainingOperator
from tests.parts import PARTS, dataset


class Killed(TrainingOperator):
    def predict_batch(self, batch, batch_info):
        if str(batch_info["batch_idx"]) == os.environ.get("KILLED_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        print("batch", batch_info["batch_idx"], flush=True)
        return super().predict_batch(batch, batch_info)


with TorchTrainer(**PARTS, training_operator_cls=Killed, ema_decay=0.9) as trainer:
    trainer.fit(1, run_dir=f"{sys.argv[1]}/run")
    trainer.predict(DataLoader(dataset(200), 4), out=f"{sys.argv[1]}/out")
