"""Require that this tree computes the very bits that an earlier commit computes on this machine.

python -m release_tests.same_bits [COMMIT]
"""

import argparse
import hashlib
import itertools
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import distrain

RELEASE = "e35e472"
SYNCS: dict[str, dict[str, Any]] = {
    "shared memory": {},
    "DDP": {"ddp_args": {}},
    "FSDP, clipped": {"strategy": "fsdp", "clip_grad_norm": 0.5},
}

Bits = dict[str, dict[str, Any]]  # by case, then by what was measured


def make_model(config: dict[str, Any]) -> nn.Module:
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3)
    )


def make_loaders(config: dict[str, Any]) -> tuple[DataLoader, DataLoader]:
    """Nine batches. The last has five samples, which leaves one of three workers without any."""
    inputs = torch.randn(101, 8, generator=torch.Generator().manual_seed(0))
    data, size = TensorDataset(inputs, inputs[:, :3].argmax(1)), config[distrain.BATCH_SIZE]
    return DataLoader(data, size, shuffle=True), DataLoader(data, size)


def bits_of_run(**keywords: Any) -> dict[str, Any]:
    with distrain.TorchTrainer(
        model_creator=make_model,
        data_creator=make_loaders,
        optimizer_creator=torch.optim.AdamW,
        loss_creator=nn.CrossEntropyLoss,
        config={distrain.BATCH_SIZE: 12, "lr": 0.01},
        seed=7,
        use_gpu=False,
        **keywords,
    ) as trainer:
        # Whole epochs with accumulation, since a step has not always been an update.
        num_steps = [1] * 9 if keywords["accumulate_batches"] == 1 else [None]
        results = [trainer.train(each) for each in (*num_steps, None)]
        state = trainer.get_model().state_dict()
        return {
            "train_loss": [float(result["train_loss"]).hex() for result in results],
            "val_loss": float(trainer.validate()["val_loss"]).hex(),
            **{name: tensor.numpy().tobytes().hex() for name, tensor in state.items()},
        }


def measure() -> Bits:
    """Runs in the tree under test, with whichever launcher is its default."""
    if not Path(distrain.__file__).resolve().is_relative_to(Path.cwd()):
        raise SystemExit(f"{distrain.__file__} is not the distrain in {Path.cwd()}.")
    return {
        f"{count} worker(s), {sync}, accumulate_batches={accumulate}": bits_of_run(
            num_workers=count, accumulate_batches=accumulate, **SYNCS[sync]
        )
        for count, sync, accumulate in itertools.product((1, 2, 3), SYNCS, (1, 2))
    }


def measured_in(tree: Path) -> Bits:
    with tempfile.TemporaryDirectory() as scratch:
        script, out = shutil.copy(__file__, scratch), Path(scratch, "bits.json")
        subprocess.run(
            [sys.executable, script, "--measure", out],
            cwd=tree,
            env=os.environ | {"PYTHONPATH": str(tree)},
            check=True,
        )
        bits: Bits = json.loads(out.read_text())
    return bits


def measured_at(commit: str, root: Path) -> Bits:
    """Kept in runs/, for the next comparison."""
    archive = subprocess.check_output(["git", "archive", commit, "distrain"], cwd=root)
    machine = f"{platform.uname()} {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
    key = hashlib.sha256(archive + Path(__file__).read_bytes() + machine.encode()).hexdigest()
    kept = root / "runs" / "same_bits" / f"{key[:16]}.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
            text = json.dumps(measured_in(Path(tree)))
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(text)
    bits: Bits = json.loads(kept.read_text())
    return bits


def verdict(before: dict[str, Any], now: dict[str, Any]) -> str:
    differing = [name for name in before if now.get(name) != before[name]]
    return f"DIFFERS in {', '.join(differing)}" if differing else "same bits"


def main() -> None:
    parser = argparse.ArgumentParser("release_tests.same_bits", description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE, help=f"default: {RELEASE}")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        args.measure.write_text(json.dumps(measure()))
        return
    root = Path(__file__).resolve().parent.parent
    before, now = measured_at(args.commit, root), measured_in(root)
    verdicts = {case: verdict(bits, now[case]) for case, bits in before.items()}
    for case, text in verdicts.items():
        print(f"{case}: {text}")
    raise SystemExit(any(text.startswith("DIFFERS") for text in verdicts.values()))


if __name__ == "__main__":
    main()
