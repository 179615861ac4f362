"""What a sharded folder refuses, and how it is written to other stores than S3."""

import json
import shutil
import zlib

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from distrain import CheckpointError, checkpoint
from distrain.checkpoint import folder
from tests.parts import assert_same


def as_the_release_wrote_it(path):
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    metadata = header["__metadata__"]
    own = json.loads(metadata["distrain"])
    del own["subfolder"], own["blocks"], own["block_bytes"], metadata["distrain_crc32"]
    metadata["distrain"] = json.dumps(own)
    metadata["distrain_crc32"] = str(zlib.crc32(json.dumps(header, sort_keys=True).encode()))
    path.write_bytes(content[:8] + json.dumps(header).encode().ljust(size) + content[8 + size :])


def test_a_shard_from_another_save_is_refused(make_trainer, tmp_path):
    trainer = make_trainer(strategy="fsdp", num_workers=2)
    for name in "ab":
        trainer.train(num_steps=1)
        trainer.save(tmp_path / name, sharded=True)
    wanted = trainer.state_dict()["models"]
    for rank, is_old in ((0, False), (1, False), (1, True)):
        mixed = shutil.copytree(tmp_path / "b", tmp_path / f"mixed-{rank}-{is_old}")
        source, target = (next(f.rglob(f"0000{rank}-of-*")) for f in (tmp_path / "a", mixed))
        shutil.copy(source, target)
        if is_old:
            as_the_release_wrote_it(target)
        with pytest.raises(CheckpointError, match=f"{target} is from another save"):
            trainer.load(mixed)
        assert_same(trainer.state_dict()["models"], wanted)


@pytest.mark.parametrize("is_old", [False, True])
def test_any_rows_are_read_and_checked(tmp_path, is_old):
    values, save = torch.randn(1000, 301), folder.Save(str(tmp_path), folder.new_subfolder(), 1)
    folder.write_file(save, 0, folder.contents_of({"models": values}, None, 0, True))
    folder.commit(save)
    path = next(tmp_path.rglob("*.safetensors"))
    if is_old:
        as_the_release_wrote_it(path)
    stored = checkpoint.read(tmp_path)["models"]
    for start, stop in ((0, 1000), (0, 1), (217, 218), (300, 700), (999, 1000), (5, 5)):
        assert torch.equal(stored.read(range(start, stop)), values[start:stop])
    content = bytearray(path.read_bytes())
    content[content.index(values[500].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    for rows in (None, range(500, 501), range(300, 700)):
        with pytest.raises(CheckpointError, match="damaged"):
            stored.read(rows)


class LikeGcs(MemoryFileSystem):
    """gcsfs has a `mv` of its own, which expands a path unless it gets lists."""

    protocol = ("gs", "gcs")

    @classmethod
    def _strip_protocol(cls, path):
        return MemoryFileSystem._strip_protocol(path.removeprefix("gs://"))

    def mv(self, old, new):
        pairs = zip(old, new, strict=True) if isinstance(old, list) else []
        for source, target in pairs or [(path, new) for path in self.expand_path(old)]:
            self.cp_file(source, target)
            self.rm_file(source)


def test_a_name_is_no_pattern_to_a_store_with_its_own_move(tmp_path):
    fsspec.register_implementation("gs", LikeGcs, clobber=True)
    url = f"gs:/{tmp_path}/run[1].pt"
    for step in (1, 2):
        checkpoint.write({"step": step}, url)
        assert checkpoint.read(url) == {"step": step}
    assert LikeGcs().ls(str(tmp_path), detail=False) == [f"{tmp_path}/run[1].pt"]
