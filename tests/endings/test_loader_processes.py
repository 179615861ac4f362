import multiprocessing
import os
import signal
import subprocess
import tempfile

import pytest
from torch.utils.data import DataLoader, TensorDataset, default_collate

from distrain import TorchTrainer
from distrain.data.shield import shield
from tests.defaults.support import points, regression
from tests.scripts import wait_until


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    """An empty temporary folder, in a process that has made none for multiprocessing yet."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", None)
    return folder


def started(loader):
    """An iterator that has given a batch, and its process."""
    before = set(multiprocessing.active_children())
    shield(loader)
    batches = iter(loader)
    next(batches)
    [process] = set(multiprocessing.active_children()) - before
    return batches, process


def test_a_program_that_a_loader_process_starts_can_still_be_terminated():
    class Piped(TensorDataset):
        def __getitem__(self, index):
            with subprocess.Popen(["sleep", "20"]) as program:
                program.terminate()
            assert program.returncode == -signal.SIGTERM
            return super().__getitem__(index)

    loader = DataLoader(Piped(*points(2)), 2, num_workers=1)
    with TorchTrainer(**regression(data_creator=lambda config: loader)) as trainer:
        assert trainer.train()["num_samples"] == 2


def test_a_process_that_its_parent_terminates_leaves_no_folder(temporary):
    _batches, process = started(DataLoader(TensorDataset(*points(8)), 2, num_workers=1))
    assert len(os.listdir(temporary)) == 1
    process.terminate()
    process.join()
    assert os.listdir(temporary) == []


def test_it_leaves_its_parents_folder(temporary):
    own = temporary / "own"
    own.mkdir()
    multiprocessing.current_process()._config["tempdir"] = str(own)
    _batches, process = started(DataLoader(TensorDataset(*points(8)), 2, num_workers=1))
    process.terminate()
    process.join()
    assert own.is_dir()


def test_batches_without_tensors_need_no_socket(temporary, monkeypatch):
    (too_long := temporary / ("x" * 110)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_long))
    loader = DataLoader(["a", "b"], 1, num_workers=1, collate_fn="".join)
    shield(loader)
    assert list(loader) == ["a", "b"]


def test_a_first_tensor_that_is_sent_while_the_process_ends_leaves_no_folder(temporary, tmp_path):
    class Late:
        """The queue's thread pickles it only once multiprocessing has cleaned up."""

        def __init__(self, samples):
            self.batch = default_collate(samples)
            self.has_cleaned_up, self.is_sent = [], []
            multiprocessing.util.Finalize(None, self.wait_for_sending, exitpriority=-1000)

        def wait_for_sending(self):
            self.has_cleaned_up.append(True)
            wait_until(lambda: self.is_sent)

        def __reduce__(self):
            wait_until(lambda: self.has_cleaned_up)
            multiprocessing.reduction.ForkingPickler.dumps(self.batch)
            self.is_sent.append(True)
            return list, ()

    def collate(samples):
        if samples == [0]:
            return None
        (tmp_path / "collated").touch()
        return Late([points(1)[0]])

    batches, process = started(DataLoader(range(2), 1, num_workers=1, collate_fn=collate))
    wait_until((tmp_path / "collated").exists)
    del batches
    process.join()
    assert (process.exitcode, os.listdir(temporary)) == (0, [])
