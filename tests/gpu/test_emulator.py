"""The emulator has the traps of a real GPU, and computes what the CPU does."""

import copy
import ctypes
import gc
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gpu_emulator
from tests.gpu.parts import TWO, emulated, needs
from tests.parts import assert_same
from tests.scripts import run_python

pytestmark = [emulated, needs(2)]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("operation", [torch.add, torch.matmul])
def test_tensors_on_two_devices_do_not_mix(operation, other):
    with pytest.raises(RuntimeError, match="same device"):
        operation(torch.ones(2, 2, device="cuda:0"), torch.ones(2, 2, device=other))


OPERATIONS = {
    "arithmetic": (lambda x: (x * 2).sum(), 0),
    "a copy that does not block": (lambda x: x.to("cpu", non_blocking=True), 0),
    "indices on the device": (lambda x: x[x.long()], 0),
    "item": (lambda x: x[0].item(), 1),
    "a copy to the host": (torch.Tensor.cpu, 1),
    "a copy to the device": (lambda x: torch.tensor([1.0], device="cuda"), 1),
    "a mask": (lambda x: x[x > 0], 1),
    "nonzero": (torch.nonzero, 1),
}


@pytest.mark.parametrize(("operation", "num_waits"), OPERATIONS.values(), ids=OPERATIONS)
def test_waits_are_counted(operation, num_waits):
    values = torch.ones(3, device="cuda")
    before = gpu_emulator.counts().stream_waits
    operation(values)
    assert gpu_emulator.counts().stream_waits - before == num_waits


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
    "LSTM": lambda: nn.LSTM(8, 4, num_layers=2),
    "GRU": lambda: nn.GRU(8, 4),
    "RMSNorm": lambda: nn.RMSNorm(8),
}


@pytest.mark.parametrize("make_layer", LAYERS.values(), ids=LAYERS)
def test_outputs_and_gradients_are_the_cpus(make_layer):
    torch.manual_seed(0)
    layer, inputs, found = make_layer(), torch.randn(3, 5, 8), []
    for own, device in (layer, "cpu"), (copy.deepcopy(layer).cuda(), "cuda"):
        output = own(inputs.to(device))
        output = output[0] if isinstance(output, tuple) else output
        output.sin().sum().backward()
        found.append([tensor.cpu() for tensor in (output, *(p.grad for p in own.parameters()))])
    assert_same(*found, atol=1e-5)


def test_a_kernel_that_nothing_computes_raises():
    nested = torch.nested.as_nested_tensor([torch.ones(2, 2).cuda(), torch.ones(3, 2).cuda()])
    with pytest.raises(RuntimeError, match="not supported"):
        nested.to_padded_tensor(0).cpu()


def test_a_list_on_two_devices_is_changed_once():
    tensors = [torch.zeros(1).cuda(), torch.zeros(1)]
    torch._foreach_add_(tensors, 1)
    assert [tensor.item() for tensor in tensors] == [1, 1]


def test_a_result_is_freed_without_the_garbage_collector():
    values = torch.ones(2**20, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    (values + 1).cpu()
    assert torch.cuda.memory_allocated() == before


def test_memory_runs_out_at_the_limit():
    torch.cuda.set_per_process_memory_fraction(0.001)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(2**28, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_collectives_on_long_messages(make_trainer):
    values = torch.arange(2**19 + 6, dtype=torch.float32)

    def run():
        own = values.cuda() * (dist.get_rank() + 1)
        summed, first = own.clone(), own.clone()
        joined, half = own.new_empty(2 * len(own)), own.new_empty(len(own) // 2)
        dist.all_reduce(summed), dist.broadcast(first, 0)
        dist.all_gather_into_tensor(joined, own), dist.reduce_scatter_tensor(half, own)
        return [tensor.cpu() for tensor in (summed, first, joined, half)]

    for rank, found in enumerate(make_trainer(**TWO).apply_all_workers(run)):
        joined = torch.cat([values, 2 * values])
        assert_same(found, [3 * values, values, joined, (3 * values).chunk(2)[rank]])


@pytest.mark.parametrize(("is_grouped", "returns"), [(False, False), (True, True)])
def test_an_abort_waits_for_another_communicators_stuck_kernel_unless_grouped(is_grouped, returns):
    script = f"from {__name__} import abort_two; abort_two({is_grouped})"
    assert run_python("-c", script, FAKE_ABORT_SYNCS="1").strip() == str(returns)


def abort_two(is_grouped):
    """Rank 0 of two communicators has a collective on each, which rank 1 never joins."""

    class UniqueId(ctypes.Structure):
        _fields_ = (("text", ctypes.c_char * 128),)

    def join(comm, name, rank):
        torch.cuda.set_device(rank)
        assert nccl.ncclCommInitRank(ctypes.byref(comm), 2, name, rank) == 0

    def abort():
        is_grouped and nccl.ncclGroupStart()
        for comm in comms:
            nccl.ncclCommAbort(comm)
        is_grouped and nccl.ncclGroupEnd()

    nccl, comms = gpu_emulator.native, [ctypes.c_void_p(), ctypes.c_void_p()]
    byte = ctypes.create_string_buffer(8)
    for comm in comms:
        nccl.ncclGetUniqueId(ctypes.byref(name := UniqueId()))
        threading.Thread(target=join, args=(ctypes.c_void_p(), name, 1)).start()
        join(comm, name, 0)
        nccl.ncclAllReduce(byte, byte, ctypes.c_size_t(1), 0, 0, comm, None)
    (aborting := threading.Thread(target=abort, daemon=True)).start()
    aborting.join(60 if is_grouped else 1)
    print(not aborting.is_alive())
