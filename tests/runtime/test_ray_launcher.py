"""Starting and ending workers on Ray."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
import torch
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, ArgumentError, ResourceError, RunError, TorchTrainer, WorkerError
from distrain.runtime.launchers.ray import placement
from distrain.settings import Settings
from tests import parts
from tests.parts import PARTS, PlainLoop, assert_trained_like, dataset
from tests.scripts import is_running, run_python


def live_placement_groups():
    return {
        k for k, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"
    }


def test_one_worker_does_not_import_ray():
    script = """
import sys
from distrain import TorchTrainer
from tests.parts import PARTS
with TorchTrainer(**PARTS) as trainer:
    trainer.train(), trainer.validate(), trainer.reconfigure({"lr": 1}), trainer.state_dict()
print("ray" in sys.modules)
"""
    assert run_python("-c", script).strip() == "False"


@pytest.mark.slow
def test_its_own_ray_stays_on_loopback_and_ends_with_the_trainer():
    script = """
import ipaddress, os, psutil, ray
from distrain import TorchTrainer
from tests.parts import PARTS

shared_before = set(os.listdir("/dev/shm"))
too_many = min(os.cpu_count() + 1, 3)
with TorchTrainer(**PARTS | {"num_workers": too_many}) as trainer:
    assert trainer.train()["num_samples"] == 101
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    for process in family:
        for link in process.net_connections("tcp"):
            address = ipaddress.ip_address(link.laddr.ip.removeprefix("::ffff:"))
            assert address.is_loopback, (process.cmdline(), link)
    assert not ray.get_runtime_context().worker.node.webui_url
    assert trainer.apply_all_workers(lambda: os.environ["RAY_USAGE_STATS_ENABLED"])[0] == "0"
assert not ray.is_initialized() and "RAY_USAGE_STATS_ENABLED" not in os.environ
_, left = psutil.wait_procs(family[1:], timeout=10)
print([p.cmdline() for p in left], set(os.listdir("/dev/shm")) - shared_before)
"""
    output = run_python("-c", script)
    assert output.splitlines()[-1] == "[] set()" and "died" not in output


@pytest.mark.slow
def test_it_joins_the_ray_at_ray_address_and_its_workers_end_at_exit(cluster):
    script = """
import os, ray
from distrain import TorchTrainer
from tests.parts import PARTS
trainer = TorchTrainer(**PARTS | {"num_workers": 2})
print(ray.get_runtime_context().get_node_id(), *trainer.apply_all_workers(os.getpid))
"""
    context = ray.get_runtime_context()
    output = run_python(
        "-c", script, RAY_ADDRESS=context.gcs_address, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
    )
    node, *pids = next(
        line for line in output.splitlines() if context.get_node_id() in line
    ).split()
    assert node == context.get_node_id()
    assert len(pids) == 2 and not any(is_running(int(pid)) for pid in pids)


@pytest.mark.slow
def test_two_trainers_start_at_once_and_leave_nothing_behind(cluster):
    big = torch.zeros(50_000_000)  # 200 MB, which both creators close over

    def make_data(config):
        loader = DataLoader(
            dataset(101), config[BATCH_SIZE], num_workers=1, persistent_workers=True
        )
        loader.big = big
        return loader

    def make_model(config):
        model = parts.model_creator(config)
        model.address_of_big = big.data_ptr()
        return model

    def run(force):
        keywords = {"num_workers": 2, "data_creator": make_data, "model_creator": make_model}
        trainer = TorchTrainer(**PARTS | keywords)
        trainer.train()
        assert_trained_like(trainer, plain.model)
        assert all(
            trainer.apply_all_operators(
                lambda o: o.train_loader.big.data_ptr() == o.model.address_of_big
            )
        )
        workers = [psutil.Process(pid) for pid in trainer.apply_all_workers(os.getpid)]
        family = workers + [child for worker in workers for child in worker.children()]
        trainer.shutdown(force)
        return [process.pid for process in family]

    plain, groups = PlainLoop(), live_placement_groups()
    plain.train()
    with ThreadPoolExecutor() as threads:
        pids = [pid for family in threads.map(run, [False, True]) for pid in family]
    assert len(pids) == 8 and not any(map(is_running, pids))
    assert live_placement_groups() == groups


def test_every_printed_line_arrives_with_its_rank_and_a_breakpoint_says_what_to_do(
    cluster, make_trainer, capsys
):
    def talk():
        for number in range(500):  # Ray would merge lines that differ only in numbers
            print("line", number)
        print("unfinished", end="", file=sys.stderr)

    with make_trainer(num_workers=2, launcher="ray") as trainer:
        with pytest.raises(RunError, match="num_workers=1"):
            trainer.apply_all_workers(lambda: breakpoint())
        trainer.apply_all_workers(talk)
    out, err = capsys.readouterr()
    for rank in range(2):
        own = [line for line in out.splitlines() if line.startswith(f"[rank {rank}]")]
        assert own == [f"[rank {rank}] line {number}" for number in range(500)]
        assert f"[rank {rank}] unfinished\n" in err


def test_a_failed_constructor_leaves_nothing_behind(cluster, tmp_path):
    def fail_on_one(config):
        assert torch.distributed.get_rank() == 0, "no data here"
        return parts.data_creator(config)

    groups = live_placement_groups()
    with pytest.raises(WorkerError, match=r"Worker 1 raised.*no data here.*data_creator"):
        TorchTrainer(
            **PARTS | {"data_creator": fail_on_one},
            num_workers=2,
            initialization_hook=lambda: (tmp_path / str(os.getpid())).touch(),
        )
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2 and not any(map(is_running, pids))
    assert live_placement_groups() == groups


def test_a_creator_that_cannot_be_pickled_is_named_with_the_object(cluster):
    lock, groups = threading.Lock(), live_placement_groups()

    def helper():
        return lock

    def make_data(config):
        return helper()

    with pytest.raises(ArgumentError, match=r"data_creator cannot be sent.*`lock` \(lock\)"):
        TorchTrainer(**PARTS | {"data_creator": make_data}, num_workers=2)
    with pytest.raises(ArgumentError, match=r"config cannot be sent.*`guard` \(lock\)"):
        TorchTrainer(**PARTS | {"config": {"guard": lock}}, num_workers=2)
    assert live_placement_groups() == groups


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_workers": 2, "use_gpu": True}, "2 worker.*1 GPU each.*has 24 CPU and 0 GPU"),
        ({"num_workers": 25, "config": {}}, "25 worker.*1 CPU.*has 24 CPU"),
        ({"num_workers": 2, "num_cpus_per_worker": 13, "timeout_s": 0.5}, "13 CPU.*after 0.5 s"),
        ({"use_gpu": True, "num_gpus_per_worker": 64}, "asks for 64 GPU, but torch"),
    ],
)
def test_resources_that_cannot_be_met_say_what_was_asked_and_what_there_is(
    cluster, keywords, message
):
    groups = live_placement_groups()
    with pytest.raises(ResourceError, match=message):
        TorchTrainer(**PARTS | keywords)
    assert live_placement_groups() == groups


@pytest.mark.parametrize(
    ("keywords", "gpus_exist", "gpus", "backend"),
    [
        ({}, False, None, "gloo"),
        ({}, True, 1, "nccl"),
        ({"use_gpu": False}, True, None, "gloo"),
        ({"num_gpus_per_worker": 0}, True, None, "gloo"),
        ({"num_gpus_per_worker": 0.5}, True, 0.5, "gloo"),
        ({"num_gpus_per_worker": 2, "backend": "gloo"}, True, 2, "gloo"),
    ],
)
def test_the_bundle_and_the_backend_follow_the_keywords(keywords, gpus_exist, gpus, backend):
    settings = Settings.from_keywords(PARTS | {"use_gpu": "auto"} | keywords)
    bundle = placement.bundle_for(settings, gpus_exist)
    assert (bundle.get("GPU"), settings.backend_for(gpus or 0)) == (gpus, backend)


def test_a_fraction_cannot_span_two_gpus_nor_a_worker_two_nodes():
    assert placement.num_that_fit({"CPU": 1, "GPU": 0.4}, [{"CPU": 8, "GPU": 2}, {"CPU": 8}]) == 4
    assert placement.num_that_fit({"CPU": 2}, [{"CPU": 3}, {"CPU": 3}]) == 2


@pytest.mark.slow
def test_two_nodes_train_by_ddp_and_fractional_workers_share_a_gpu(tmp_path):
    # The GPUs are logical ones. Each worker notes the one that Ray has given it.
    script = f"""
import os, pathlib, time, ray, torch
from ray.cluster_utils import Cluster
from distrain import ResourceError, TorchTrainer
from tests.parts import PARTS, PlainLoop, assert_trained_like

head = dict(num_cpus=2, num_gpus=1, include_dashboard=False)
cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
cluster.add_node(num_cpus=1)
cluster.wait_for_nodes()
with TorchTrainer(**PARTS, num_workers=3) as trainer:
    plain = PlainLoop()
    plain.train()
    assert trainer.train(profile=True)["profile"]["gradient_sync"] == "ddp"
    assert_trained_like(trainer, plain.model)
    assert sorted(trainer.apply_all_operators(lambda o: o.local_rank)) == [0, 0, 1]

def note():
    pathlib.Path({str(tmp_path)!r}, str(os.getpid())).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    while len(os.listdir({str(tmp_path)!r})) < 2:
        time.sleep(0.05)
try:
    halves = dict(use_gpu=True, num_gpus_per_worker=0.5, initialization_hook=note)
    TorchTrainer(**PARTS | halves, num_workers=2).shutdown()
except ResourceError:
    assert not torch.cuda.is_available()
ray.shutdown()
cluster.shutdown()
"""
    run_python("-c", script, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["0", "0"]
