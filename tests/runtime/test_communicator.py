import threading
from types import SimpleNamespace

import torch.distributed as dist

from distrain.distributed import communicator


def test_the_watch_for_nccl_aborts_the_group_when_a_worker_leaves():
    host, aborted = communicator.Communicator(), threading.Event()
    rendezvous = communicator.Rendezvous(
        "127.0.0.1", host.open_store("127.0.0.1"), "gloo", timeout_s=30
    )
    host.join(rendezvous)
    group = SimpleNamespace(abort=aborted.set)
    threading.Thread(target=communicator._abort_when_one_leaves, args=(rendezvous, group)).start()
    assert not aborted.wait(0.2)
    assert host.leave()
    assert aborted.wait(30)
    assert not dist.is_initialized()
