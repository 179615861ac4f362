import os

# Before Ray is imported: stay on loopback, and report nothing.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ["WANDB_MODE"] = "offline"
# Before torch is imported. On busy cores, spinning threads make a tiny kernel take 10 ms.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import ctypes
import gc
import logging
import signal
from pathlib import Path

import pytest
import torch

from creators import fashion_mnist
from distrain import ArgumentError, TorchTrainer
from distrain.session.reuse import existing_parameters
from tests import warm_ray
from tests.parts import PARTS, SEED
from tests.sharding.parts import HAS_FSDP


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    torch.set_num_threads(1)  # the models are tiny; scripts keep the default
    config.addinivalue_line("markers", "ray: uses the shared Ray; it is set from the fixtures")


def pytest_itemcollected(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    launchers = [value.get("launcher") if type(value) is dict else value for value in values]
    if "cluster" in item.fixturenames or "ray" in (v for v in launchers if type(v) is str):
        item.add_marker("ray")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an older torch, a case that shards is skipped where the trainer refuses it."""
    try:
        return (yield)
    except ArgumentError as error:
        if not HAS_FSDP and "needs torch 2.13" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Each trainer and each garbage collection would walk the objects of all that is imported."""
    gc.collect()
    parameters = list(existing_parameters().values())
    gc.freeze()
    for parameter in map(ctypes.py_object, parameters):  # trainers must still find these
        ctypes.pythonapi.PyObject_GC_UnTrack(parameter)
        ctypes.pythonapi.PyObject_GC_Track(parameter)


@pytest.fixture(scope="session")
def cluster():
    """One Ray for all tests. Its CPUs are logical ones, and it has no GPUs."""
    import ray  # not at the top, so that the tests of one worker run without Ray

    with warm_ray.serving() as variables:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (variables | {"RAY_prestart_worker_first_driver": "0"}).items():
                patch.setenv(name, value)
            # Seats let a test limit its trials, whatever CPUs they ask for.
            ray.init(
                "local",
                resources={"seat": 4},
                num_cpus=24,
                num_gpus=0,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
        yield
        ray.shutdown()


@pytest.fixture
def make_trainer(request):
    """Builds a trainer from tests.parts and the given keywords. Several workers are local ones."""
    trainers = []

    def make(**keywords):
        if keywords.get("launcher") == "ray":
            request.getfixturevalue("cluster")
        elif keywords.get("num_workers", 1) != 1:  # "auto" would see that some test imports Ray
            keywords.setdefault("launcher", "local")
        trainers.append(TorchTrainer(**PARTS | keywords))
        return trainers[-1]

    yield make
    for trainer in trainers:
        trainer.shutdown()


@pytest.fixture(scope="session")
def fashion_dir():
    folder = os.environ.get("FASHION_MNIST_DIR", fashion_mnist.DEFAULT_DIR)
    if not Path(folder).is_dir():
        message = "needs Debian's dataset-fashion-mnist, or its files in FASHION_MNIST_DIR"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
    return folder


@pytest.fixture
def tiny_bert(tmp_path):
    import tokenizers
    import transformers

    folder = tmp_path / "tiny bert"
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [], unk_token="?")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), pad_token="\0"
    ).save_pretrained(folder)
    torch.manual_seed(SEED)
    shape = transformers.BertConfig(
        vocab_size=128,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    transformers.BertModel(shape).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def as_a_power_cut(monkeypatch):
    """An exception then leaves fit no chance to save."""
    monkeypatch.setattr("distrain.fit.loop.Fit._wind_up_after", lambda self, error: None)
