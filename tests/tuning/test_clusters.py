"""Tune where nodes come and go, the store limits its copies, or the driver has no GPU."""

import os
import pickle
import subprocess
import sys
import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import pyarrow.fs
import pytest
import ray
import ray.cloudpickle
import torch
from fsspec.implementations.memory import MemoryFileSystem
from ray import tune
from ray.train import ScalingConfig

from distrain import ResourceError, TorchTrainer, WorkerError
from distrain.tuning import trial_checkpoints
from tests.parts import PARTS
from tests.scripts import ROOT
from tests.tuning.versions import trial_by_hand

AUTO = PARTS | {"use_gpu": "auto"}


@pytest.fixture
def nodes(cluster, monkeypatch):
    """What Ray lists as its nodes: the head, and those that a test appends."""
    listed = [{"Alive": True, "Resources": {"CPU": 2}}]
    monkeypatch.setattr(ray, "nodes", lambda: listed)
    return listed


def bundles_of(trainable):
    # Tune unpickles the class for each trial.
    return pickle.loads(ray.cloudpickle.dumps(trainable)).default_resource_request({}).bundles


def test_trials_wait_for_a_gpu_node_that_is_away_and_do_not_move_to_the_cpu(nodes, caplog):
    with_gpu = {"Alive": True, "Resources": {"CPU": 2, "GPU": 1}}
    away = {"Alive": False, "Resources": {}}
    trainable = TorchTrainer.as_trainable(**AUTO)
    for node in (with_gpu, away, away, with_gpu, with_gpu):
        nodes[1:] = [node]
        assert bundles_of(trainable) == [{"CPU": 1, "GPU": 1}]
    chosen, waiting, back = caplog.messages
    assert "each worker of every trial takes one" in chosen
    assert "1 GPU each" in waiting and "Trials wait" in waiting and "has room" in back


def test_a_gpu_that_joins_later_serves_only_the_next_experiment(nodes, caplog):
    trainable = TorchTrainer.as_trainable(**AUTO)
    assert bundles_of(trainable) == [{"CPU": 1}]
    nodes.append({"Alive": True, "Resources": {"CPU": 2, "GPU": 1}})
    assert bundles_of(trainable) == [{"CPU": 1}]
    assert len(caplog.messages) == 1 and "every trial runs on the CPU" in caplog.text
    assert bundles_of(TorchTrainer.as_trainable(**AUTO)) == [{"CPU": 1, "GPU": 1}]


def test_what_a_fixed_cluster_can_never_give_is_refused(nodes):
    nodes[0]["Resources"]["GPU"] = 1
    with pytest.raises(ResourceError, match=r"2 worker.*1 GPU each.*num_gpus_per_worker"):
        bundles_of(TorchTrainer.as_trainable(**AUTO, num_workers=2))
    spread = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
    with pytest.raises(ResourceError, match="STRICT_SPREAD"):
        bundles_of(TorchTrainer.as_trainable(**AUTO, scaling_config=spread))


GROWING = """
import sys
import ray
from ray import tune
from ray.cluster_utils import Cluster
from distrain import TorchTrainer
from tests.parts import PARTS

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
ray.init(cluster.address)

class AddsNode(tune.Callback):
    def on_step_end(self, iteration, trials, **info):
        if iteration == 10:
            print("before the node:", trials[0].status)
            cluster.add_node(num_cpus=1)

analysis = tune.run(
    TorchTrainer.as_trainable(**PARTS),
    stop={"training_iteration": 1},
    callbacks=[AddsNode()],
    storage_path=sys.argv[1],
)
print("samples", analysis.trials[0].last_result["num_samples"])
ray.shutdown()
cluster.shutdown()
"""


@pytest.mark.slow
def test_tune_waits_for_a_real_node_to_join(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", GROWING, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert "Trials wait" in done.stderr and "before the node: PENDING" in done.stdout, done.stderr
    assert "samples 101" in done.stdout


class SmallCopies(MemoryFileSystem):
    """Like S3, with 1,000 bytes in place of 5 GB."""

    def cp_file(self, source, target, **keywords):
        if self.size(source) > 1000:
            raise OSError("The specified copy source is larger than the maximum allowable size")
        super().cp_file(source, target, **keywords)


def test_an_exploit_copies_more_than_the_store_does_in_one_call(tmp_path, monkeypatch):
    store, added = SmallCopies(), []
    files = {"checkpoint.pt": os.urandom(5000), "more/big.gz": os.urandom(1001), ".small": b"{}"}
    store.pipe({f"{tmp_path}/donor/{name}": content for name, content in files.items()})
    registry = SimpleNamespace(folder=f"{tmp_path}/own", add=lambda saved, _: added.append(saved))
    monkeypatch.setattr(trial_checkpoints, "CheckpointRegistry", lambda trial: registry)
    monkeypatch.setattr(trial_checkpoints, "_CHUNK_BYTES", 700)
    filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(store))
    trial_checkpoints.start_from_copy(None, tune.Checkpoint(f"{tmp_path}/donor", filesystem), {})
    assert {name: store.cat_file(f"{added[0].path}/{name}") for name in files} == files


class OnGpu(torch.Tensor):
    """Stands in for a CUDA tensor, which a process without a GPU cannot unpickle."""

    is_cuda = True

    def detach(self):
        return self.as_subclass(torch.Tensor)


@dataclass
class Holder:
    tensor: torch.Tensor


def on_gpu():
    return torch.ones(2).as_subclass(OnGpu)


def is_plain(*tensors):
    return all(type(tensor) is torch.Tensor and tensor.tolist() == [1, 1] for tensor in tensors)


@pytest.fixture
def run_step(cluster):
    def run(step):
        trial = trial_by_hand(TorchTrainer.as_trainable(lambda trainer, info: step(), **PARTS), {})
        try:
            return trial.train()
        finally:
            trial.stop()
            os.rmdir(trial.logdir)

    return run


def test_a_result_holds_no_cuda_tensor(run_step):
    result = run_step(lambda: {"pair": (on_gpu(), 1), "nested": {"object": Holder(on_gpu())}})
    assert is_plain(result["pair"][0], result["nested"]["object"].tensor)


def test_an_error_holds_no_cuda_tensor(run_step):
    def step():
        error = ValueError("diverged", on_gpu())
        error.batch = Holder(on_gpu())
        raise error from KeyError([on_gpu()])

    with pytest.raises(ValueError, match="diverged") as caught:
        run_step(step)
    error = caught.value
    assert is_plain(error.args[1], error.batch.tensor, error.__cause__.args[0][0])


def fails_in_latin_1(*_):
    raise OSError(os.fsdecode(b"no caf\xe9"))


def test_an_error_that_is_not_utf8_keeps_its_cause(run_step):
    with pytest.raises(WorkerError, match=r"OSError: no caf\\udce9") as caught:
        run_step(fails_in_latin_1)
    assert b"fails_in_latin_1" in "".join(traceback.format_exception(caught.value)).encode()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model_creator", "override_tune_step"])
def test_tunes_driver_gets_an_error_that_is_not_utf8(cluster, tmp_path, name):
    results = tune.Tuner(
        TorchTrainer.as_trainable(**PARTS | {name: fails_in_latin_1}),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert r"OSError: no caf\udce9" in str(results.errors[0])
