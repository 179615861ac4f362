"""One contender, in a process of its own. It takes a step for each line on its standard input.

All take the Trainer's default update: AdamW at 5e-5 with a linear decay, and a norm of at most 1.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from distrain import TorchTrainer
from release_tests.benchmark.fine_tuning.texts import BATCH_SIZE


class Job:
    def __init__(self, model: str, samples_file: str, device: str) -> None:
        self.samples: Any = [{"input_ids": i} for i in json.loads(Path(samples_file).read_text())]
        self.num_steps, self.is_on_gpu = len(self.samples) // BATCH_SIZE, device == "cuda"
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
        tokenizer.pad_token = tokenizer.eos_token
        self.collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        self._name, self._start, self._num_seen = model, 0.0, 0

    def make_model(self) -> Any:
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(self._name).float()
        self._model.get_input_embeddings().register_forward_pre_hook(self._count)
        return self._model

    def end_step(self) -> None:
        """Report it, and wait for the next turn."""
        if self.is_on_gpu:
            torch.cuda.synchronize()
        _report(seconds=time.perf_counter() - self._start, seen=self._num_seen)
        if not sys.stdin.readline():
            raise SystemExit
        self._start, self._num_seen = time.perf_counter(), 0

    def end(self) -> None:
        status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak
        peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024
        peak = torch.cuda.max_memory_allocated() if self.is_on_gpu else peak
        batch = self.collate([{"input_ids": s["input_ids"][:16]} for s in self.samples[:8]])
        with torch.no_grad():
            loss = self._model.eval()(**batch.to(self._model.device)).loss
        _report(peak_mb=peak / 1e6, loss=loss.item())

    def _count(self, _: Any, inputs: tuple[torch.Tensor]) -> None:
        self._num_seen += inputs[0].numel()


def trainer(job: Job, accumulate: int = 1, sampling: str = "sequential") -> None:
    """The samples come in their order, shuffled or grouped."""
    samples = job.samples
    if sampling == "batch_rebalance":  # it always shuffles, so undo that beforehand
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(42))
        samples = [samples[index] for index in order.argsort()]

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            job.end_step()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE // accumulate,
            gradient_accumulation_steps=accumulate,
            train_sampling_strategy=sampling,
            save_strategy="no",
            use_cpu=not job.is_on_gpu,
        )
        transformers.Trainer(
            job.make_model(), arguments, job.collate, samples, callbacks=[Turns()]
        ).train()


def distrain(job: Job, accumulate: int = 1, **keywords: Any) -> None:
    with TorchTrainer(
        model_creator=lambda _: job.make_model(),
        data_creator=lambda _: DataLoader(
            job.samples, BATCH_SIZE // accumulate, collate_fn=job.collate
        ),
        optimizer_creator=torch.optim.AdamW,
        scheduler_creator=torch.optim.lr_scheduler.PolynomialLR,
        scheduler_step_freq="batch",
        config={"lr": 5e-5, "weight_decay": 0.0, "total_iters": job.num_steps},
        clip_grad_norm=1.0,
        accumulate_batches=accumulate,
        use_gpu=job.is_on_gpu,
        seed=0,
        **keywords,
    ) as ours:
        for _ in range(job.num_steps):
            ours.train(num_steps=1)
            job.end_step()


def _report(**figures: float) -> None:
    print(json.dumps(figures), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    sys.stdout = sys.stderr  # the Trainer prints its results
    function, options, *described = sys.argv[1:]
    globals()[function](job := Job(*described), **json.loads(options))
    job.end()
