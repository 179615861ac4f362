"""Workers that are forked on this machine, and the choice between them and Ray."""

import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from distrain import (
    ArgumentError,
    ResourceError,
    RunError,
    TorchTrainer,
    TrainingOperator,
    WorkerError,
)
from distrain.runtime.launchers.local.launcher import LocalLauncher, share_gpus
from distrain.settings import Settings
from tests.parts import PARTS, PlainLoop, assert_trained_like, dataset
from tests.scripts import ROOT, is_running, run_python, wait_until

UNGUARDED = """
import os, pathlib, sys, time
from torch.utils.data import DataLoader
from distrain import TorchTrainer
from tests.parts import PARTS, PlainLoop, assert_trained_like, dataset

print("the script runs", flush=True)

def make_loader(config):
    return DataLoader(dataset(101), 6, num_workers=1, persistent_workers=True)

trainer = TorchTrainer(**PARTS | dict(data_creator=make_loader), num_workers=2)
plain = PlainLoop()
trainer.train(), plain.train()
assert_trained_like(trainer, plain.model)
assert "ray" not in sys.modules and not any(trainer.apply_all_workers(lambda: "ray" in sys.modules))
if os.fork() == 0:  # it holds the driver's sockets open
    time.sleep(60)
    os._exit(0)
trainer.apply_all_workers(lambda: print("under way") or time.sleep(600))
"""


def test_an_unguarded_script_runs_once_without_ray_and_its_kill_leaves_no_process(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, tmp_path / "train.py"]
    with psutil.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as script:
        lines = [script.stdout.readline() for _ in range(3)]
        (fork,) = [child for child in script.children() if child.cmdline() == script.cmdline()]
        family = set(script.children(recursive=True)) - {fork}
        script.kill()
        try:
            wait_until(lambda: not any(is_running(process.pid) for process in family))
        finally:
            fork.kill()
    assert sorted(lines) == ["[rank 0] under way\n", "[rank 1] under way\n", "the script runs\n"]
    # The server, perhaps its importer, the parent, two workers and their loader processes.
    assert len(family) in (6, 7)


@pytest.mark.slow
def test_a_creator_that_imports_ray_data_gets_ray():
    script = """
import sys
from distrain import BATCH_SIZE, TorchTrainer
from tests.parts import PARTS, dataset

def make_stream(config):
    import ray.data
    return ray.data.from_items([{"x": x.numpy(), "y": int(y)} for x, y in dataset(40)])

assert "ray" not in sys.modules
with TorchTrainer(**PARTS | dict(data_creator=make_stream), num_workers=2) as trainer:
    print("samples", trainer.train()["num_samples"], sys.modules["ray"].is_initialized())
"""
    assert "samples 40 True" in run_python("-c", script)


def test_the_fork_server_has_started_no_thread_and_asked_nothing_of_cuda():
    script = """
import os, psutil, torch
from distrain.runtime.launchers.local import fork_server

calls = []
torch.cuda.init = torch.cuda._lazy_init = lambda: calls.append("init")
torch.cuda.is_available = lambda: os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
fork_server.preload()
print(calls, psutil.Process().num_threads())
"""
    assert run_python("-c", script, OMP_NUM_THREADS="1").strip() == "[] 1"


def test_workers_get_the_directory_variables_and_streams_of_the_moment(
    make_trainer, tmp_path, monkeypatch, capsys
):
    make_trainer(num_workers=2)  # the server is running before the changes
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA_ROOT", "/data")
    monkeypatch.syspath_prepend(tmp_path)
    trainer = make_trainer(num_workers=2, num_cpus_per_worker=2)

    def look():
        for number in range(500):
            print("line", number)
        os.write(2, b"from C \xff\n")
        return os.getcwd(), sys.path[0], os.environ["DATA_ROOT"], torch.get_num_threads()

    assert trainer.apply_all_workers(look) == [(str(tmp_path), str(tmp_path), "/data", 2)] * 2
    out, err = capsys.readouterr()
    for rank in range(2):
        own = [line for line in out.splitlines() if line.startswith(f"[rank {rank}]")]
        assert own == [f"[rank {rank}] line {number}" for number in range(500)]
        assert f"[rank {rank}] from C \ufffd\n" in err


def test_trainers_from_several_threads_leave_no_process_thread_or_descriptor(make_trainer):
    def run(force):
        trainer = make_trainer(
            num_workers=2,
            data_creator=lambda _: DataLoader(
                dataset(101), 6, num_workers=1, persistent_workers=True
            ),
        )
        trainer.train()
        workers = [psutil.Process(pid) for pid in trainer.apply_all_workers(os.getpid)]
        family = workers + [child for worker in workers for child in worker.children()]
        trainer.shutdown(force)
        return [process.pid for process in family]

    def held():
        readers = [thread for thread in threading.enumerate() if "distrain" in thread.name]
        return len(readers), psutil.Process().num_fds()

    run(False)
    wait_until(lambda: not held()[0])
    before = held()
    with ThreadPoolExecutor() as threads:
        pids = [pid for family in threads.map(run, [False, True]) for pid in family]
    assert len(pids) == 8 and not any(map(is_running, pids))
    wait_until(lambda: held() <= before)


def test_a_worker_is_replaced_after_its_parent_and_the_fork_server_have_died(make_trainer):
    trainer, plain = make_trainer(num_workers=2), PlainLoop()
    trainer.train(num_steps=3)
    pid, parent = trainer.apply_all_workers(lambda: (os.getpid(), os.getppid()))[0]
    server = os.getsid(pid)
    for victim in (server, parent, pid):
        os.kill(victim, signal.SIGKILL)
    wait_until(lambda: not is_running(server) and not is_running(parent))
    with pytest.warns(UserWarning, match="Worker 0 died"):
        trainer.train()
    plain.train()
    assert_trained_like(trainer, plain.model)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: sys.exit(3), "status 3"),
        (sys.exit, "status 0"),
        (lambda: signal.raise_signal(9), "signal 9 .*memory"),
    ],
)
def test_a_death_is_named_with_its_reason(make_trainer, end, message):
    with pytest.raises(WorkerError, match=f"Worker 1 died.*{message}"):
        make_trainer(num_workers=2).apply_all_workers(lambda: dist.get_rank() and end())


def test_a_breakpoint_says_what_to_do_and_costs_no_worker(make_trainer):
    trainer = make_trainer(num_workers=2)
    with pytest.raises(RunError, match="Debug with num_workers=1"):
        trainer.apply_all_workers(lambda: breakpoint())
    assert trainer.train()["num_samples"] == 101


def test_one_worker_runs_in_a_child_process_if_that_is_asked_for(make_trainer):
    trainer, plain = make_trainer(launcher="local"), PlainLoop()
    assert trainer.apply_all_workers(os.getpid) != [os.getpid()]
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


def test_an_operator_may_name_both_its_config_and_torch_distributed(make_trainer):
    class Both(TrainingOperator):
        def setup(self, config):
            self.seen = self.config["name"], torch.distributed.get_rank()

    __import__("torch.distributed.config")
    trainer = make_trainer(training_operator_cls=Both, config={"name": "a"}, num_workers=2)
    assert trainer.apply_all_operators(lambda operator: operator.seen) == [("a", 0), ("a", 1)]


@pytest.mark.parametrize(
    ("per_worker", "expected"),
    [
        (0, [[]] * 5),
        (1, [["4"], ["6"], ["7"]]),
        (2, [["4", "6"]]),
        (0.5, [["4"], ["6"], ["7"], ["4"], ["6"]]),
        (0.6, [["4"], ["6"], ["7"]]),
    ],
)
def test_gpus_are_shared_out_as_far_as_they_reach(per_worker, expected):
    assert share_gpus({"4": 1, "5": 0, "6": 1, "7": 1}, per_worker, num_slots=5) == expected


def test_each_worker_sees_only_its_own_gpu(tmp_path, monkeypatch):
    def note():
        (tmp_path / os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        raise EOFError

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    keywords = PARTS | {"use_gpu": "auto", "launcher": "local", "initialization_hook": note}
    with pytest.raises(WorkerError, match="EOFError"):
        TorchTrainer(**keywords, num_workers=2)
    assert sorted(os.listdir(tmp_path)) == ["3", "5"]
    with pytest.raises(ResourceError, match=r"3 worker.*1 GPU each.*has 2 GPU"):
        TorchTrainer(**keywords, num_workers=2, spare_workers=1)


def test_two_trainers_get_different_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    settings = Settings.from_keywords(PARTS | {"use_gpu": True, "num_workers": 2})
    first = LocalLauncher(settings)
    with pytest.raises(ResourceError, match="held by other trainers"):
        LocalLauncher(settings)
    first.close()
    LocalLauncher(settings).close()


def test_a_stream_that_is_odd_or_blocked_costs_no_worker(make_trainer, monkeypatch):
    class Tee:  # with no flush
        encoding, text, is_free = "ascii", "", threading.Event()

        def write(self, text):
            self.is_free.wait()
            Tee.text += text

    trainer = make_trainer(launcher="local")
    monkeypatch.setattr(sys, "stdout", Tee())
    assert trainer.apply_all_workers(lambda: print("done \N{CHECK MARK}") or 1) == [1]
    Tee.is_free.set()
    wait_until(lambda: Tee.text == "[rank 0] done \\u2713\n")


def test_an_answer_is_freed_without_the_cycle_collector(make_trainer):
    def num_mapped():
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:distrain")

    trainer = make_trainer(num_workers=2, config={"width": 5000})
    gc.collect()
    gc.disable()
    try:
        before = num_mapped()
        trainer.state_dict()
        wait_until(lambda: num_mapped() <= before, timeout_s=10)
    finally:
        gc.enable()


def test_a_replacement_comes_from_the_same_server_with_rays_limit_on_open_files(
    make_trainer, monkeypatch
):
    def look():
        return os.getppid(), resource.getrlimit(resource.RLIMIT_NOFILE)

    trainer = make_trainer(num_workers=2)
    before, _ = trainer.apply_all_workers(look)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    os.kill(trainer.apply_all_workers(os.getpid)[0], signal.SIGKILL)
    with pytest.warns(UserWarning, match="Worker 0 died"):
        trainer.train()
    assert trainer.apply_all_workers(look) == [before] * 2
    soft, hard = before[1]
    assert soft >= min(hard, 65536)


def test_ray_may_be_imported_by_a_workers_child_and_later_with_a_warning(monkeypatch, capsys):
    def look_for_ray():
        for finder in sys.meta_path[:1]:
            finder.find_spec("ray.data", None)

    def hook():
        child = multiprocessing.Process(target=look_for_ray)
        child.start(), child.join()
        assert child.exitcode == 0

    monkeypatch.delitem(sys.modules, "ray", raising=False)
    with TorchTrainer(**PARTS, num_workers=2, initialization_hook=hook) as trainer:
        trainer.apply_all_workers(look_for_ray)
    assert capsys.readouterr().err.count('pass launcher="ray"') >= 2


def test_a_launcher_that_cannot_be_is_named(monkeypatch):
    with pytest.raises(ArgumentError, match="launcher must be one of"):
        TorchTrainer(**PARTS, launcher="torchrun")
    with pytest.raises(ArgumentError, match="A Tune trial runs on Ray"):
        TorchTrainer.as_trainable(**PARTS, launcher="local")
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "2")
    with pytest.raises(ArgumentError, match="already started 2 processes"):
        TorchTrainer(**PARTS, launcher="local")
