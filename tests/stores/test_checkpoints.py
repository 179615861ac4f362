"""Checkpoints on a real S3 server."""

import gc

import pytest
import torch
from torch import nn

from distrain import CheckpointError, checkpoint
from distrain.checkpoint import folder
from distrain.checkpoint.storage import StoreError
from tests.parts import assert_same

pytestmark = pytest.mark.s3

OLD, NEW = {"weights": torch.ones(2**18)}, {"weights": torch.zeros(2**18)}


def write_sharded(state, location):
    save = folder.Save(location, folder.new_subfolder(), 1)
    folder.make_room(location)
    folder.write_file(save, 0, folder.contents_of(state, None, 0, True))
    folder.commit(save)
    return save


both_kinds = pytest.mark.parametrize("write", [checkpoint.write, write_sharded])


def holds(location, state):
    return torch.equal(checkpoint.read(location)["weights"], state["weights"])


def wide(config):
    return nn.Sequential(nn.Linear(8, 1024), *(nn.Linear(1024, 1024) for _ in range(3)))


def test_a_sharded_load_reads_about_its_size(make_trainer, server, proxy, url):
    saver = make_trainer(model_creator=wide, strategy="fsdp", num_workers=2)
    saver.train(num_steps=1)
    saver.save(url, sharded=True)
    wanted, size = saver.state_dict()["models"], server.direct.du(url)
    others = [make_trainer(model_creator=wide, strategy="fsdp", num_workers=3)]
    for trainer in (saver, *others, make_trainer(model_creator=wide)):
        proxy.reset_counts()
        trainer.load(url)
        assert size <= proxy.downloaded <= 1.5 * size
        assert proxy.connections <= 2 * (trainer.num_workers + 1), "a client for each tensor"
        assert_same(trainer.state_dict()["models"], wanted)


def test_a_file_is_read_once(server, proxy, url):
    state = {"weights": torch.randn(2**20), "more": [torch.randn(2**16) for _ in range(20)]}
    checkpoint.write(state, url)
    proxy.reset_counts()
    assert_same(checkpoint.read(url), state)
    assert proxy.downloaded == pytest.approx(server.direct.size(url), rel=0.01)


@both_kinds
def test_a_store_that_is_away_is_not_an_empty_one(write, proxy, url, impatient):
    write(OLD, url)
    asks = (folder.exists, folder.is_folder, folder.lone_file, folder.sees, folder.delete)
    with proxy.refusing():
        for ask in (*asks, folder.make_room, checkpoint.read, lambda url: write(NEW, url)):
            with pytest.raises(StoreError, match=f"{url}.*Could not connect"):
                ask(url)
    assert holds(url, OLD)


def test_a_store_that_leaves_after_the_header_is_named(proxy, url, impatient):
    save = write_sharded({"models": OLD}, url)
    stored = checkpoint.read(url)["models"]["weights"]
    with proxy.refusing():
        for ask in (stored.read, lambda: folder.is_committed(save), lambda: folder.is_whole(save)):
            with pytest.raises(StoreError, match=url):
                ask()


@both_kinds
def test_a_cut_upload_leaves_the_earlier_checkpoint(write, server, proxy, url, impatient):
    write(OLD, url)
    files = server.direct.find(url)
    with proxy.cutting(2**19), pytest.raises(StoreError, match=f"Cannot write {url}"):
        write(NEW, url)
    gc.collect()  # which closes the store's file
    assert holds(url, OLD) and server.direct.find(url) == files
    assert not server.direct.list_multipart_uploads("bucket")


def test_an_upload_that_is_cut_inside_torch_says_why(proxy, url, impatient):
    checkpoint.write(OLD, url)
    with proxy.cutting(2**19), pytest.raises(StoreError, match=r"(?i)connect|http"):
        checkpoint.write({"weights": torch.zeros(2**24)}, url)  # more than s3fs buffers
    assert holds(url, OLD)


@both_kinds
def test_the_libraries_repeat_a_cut_transfer(write, proxy, url):
    with proxy.cutting(2**19, times=1):
        write(NEW, url)
    with proxy.cutting(2**19, times=1):
        assert holds(url, NEW)
    assert proxy.cuts == 2


@both_kinds
def test_a_download_that_is_always_cut_is_no_damage(write, proxy, url, impatient):
    write(OLD, url)
    with proxy.cutting(2**19), pytest.raises(StoreError, match=f"Cannot read {url}"):
        checkpoint.read(url)


def test_what_another_client_changes_is_seen(server, url):
    write_sharded(OLD, f"{url}/a")
    assert not folder.exists(f"{url}/b")
    server.direct.copy(f"{url}/a", f"{url}/b", recursive=True)
    server.direct.rm(f"{url}/a", recursive=True)
    assert holds(f"{url}/b", OLD) and not folder.exists(f"{url}/a")
    with pytest.raises(CheckpointError, match="No such file"):
        checkpoint.read(f"{url}/a")


def test_a_name_is_no_pattern(server, url):
    checkpoint.write(OLD, f"{url}/run1")
    for write, state in ((checkpoint.write, OLD), (write_sharded, NEW), (write_sharded, OLD)):
        write(state, f"{url}/run[1]")
        assert holds(f"{url}/run[1]", state)
    folder.delete(f"{url}/run[1]")
    assert server.direct.find(url) == [f"{url}/run1".removeprefix("s3://")]


def test_new_credentials_are_used(url, monkeypatch):
    checkpoint.write(OLD, url)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="Forbidden"):
        patch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
        folder.exists(url)
    assert folder.exists(url)
