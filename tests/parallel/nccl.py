"""A stand-in for NCCL and SyncBatchNorm's kernels, so that the CUDA branches run on the CPU.

As NCCL documents, a collective is only queued, and runs when something on the device needs its
output. One that is aborted, or whose peer is gone, returns without an error and leaves its output
unfinished, and so does every later one.
"""

from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm as SyncBatchNormFunction

from distrain.distributed.communicator import Communicator, HostCopy

device = SimpleNamespace(queue=[], events=[], is_aborted=False, must_abort=False)


def install():
    """An ``initialization_hook``. The backend "cpu:gloo" takes NCCL's branches."""
    join, all_reduce, all_gather = Communicator.join, dist.all_reduce, dist.all_gather

    def join_nccl(comm, rendezvous, *args):
        device.queue, device.is_aborted = [], False
        join(comm, replace(rendezvous, backend="cpu:gloo"), *args)

    def queued_all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if group is not dist.group.WORLD:
            device.events.append("host collective")
            return all_reduce(tensor, op, group, async_op)
        return _enqueue([tensor], lambda out: all_reduce(out[0], op, group), async_op)

    def queued_all_gather(outputs, tensor, group=None, async_op=False):
        if group is not dist.group.WORLD:
            device.events.append("host collective")
            return all_gather(outputs, tensor, group, async_op)
        return _enqueue(outputs, lambda out: all_gather(out, tensor, group), async_op)

    def list_all_gather(outputs, tensor, group=None, async_op=False):
        if group is dist.group.WORLD:  # NCCL's copies out of a buffer that it has not cleared
            for output in outputs:
                output.fill_(1)
        return queued_all_gather(outputs, tensor, group, async_op)

    def flat_all_gather(output, tensor, group, async_op=False):
        return queued_all_gather(list(output.view(group.size(), -1)), tensor, group, async_op)

    Communicator.join, dist.all_reduce, dist.all_gather = (
        join_nccl,
        queued_all_reduce,
        list_all_gather,
    )
    dist.all_gather_single = dist.all_gather_into_tensor = flat_all_gather  # its older name
    dist.ProcessGroup._get_sequence_number_for_group = lambda _: 0  # NCCL has it, "cpu:gloo" not
    _log_calls(dist, "broadcast", "collective")
    _log_calls(dist, "all_gather_object", "host collective")
    _log_calls(HostCopy, "wait", "wait")
    for name in ("item", "__bool__"):
        _log_calls(torch.Tensor, name, "read")


def _log_calls(owner, name, event):
    original = getattr(owner, name)

    def logged(*args, **keywords):
        device.events.append(event)
        return original(*args, **keywords)

    setattr(owner, name, logged)


def _enqueue(outputs, run, async_op):
    device.events.append("collective")
    device.queue.append((outputs, run))
    return SimpleNamespace(wait=_run_queue) if async_op else _run_queue()


def _run_queue():
    while device.queue:
        outputs, run = device.queue.pop(0)
        results = [output.clone() for output in outputs]
        try:
            run(results)  # even after an abort here, the peers may still get their results
        except RuntimeError:
            device.is_aborted = True
        if device.is_aborted:
            continue
        if device.must_abort:
            device.is_aborted, device.must_abort = True, False
            outputs, results = (
                [t.view(-1)[: t.numel() // 2] for t in tensors] for tensors in (outputs, results)
            )
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)


def abort_next_collective():
    device.must_abort = True


class CpuSyncBatchNorm(nn.SyncBatchNorm):
    """torch's own autograd function, for rows of features. Call ``install_batchnorm`` first."""

    def forward(self, input):
        statistics = (self.running_mean, self.running_var, self.eps, self.momentum)
        self.num_batches_tracked += 1
        return SyncBatchNormFunction.apply(
            input, self.weight, self.bias, *statistics, dist.group.WORLD, dist.get_world_size()
        )


def install_batchnorm():
    def stats(x, eps):
        return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()

    def gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts):
        total, shares = counts.sum(), counts[:, None] / counts.sum()
        mean = (means * shares).sum(0)
        variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
        return mean, (variance + eps).rsqrt()

    def backward_reduce(dy, x, mean, invstd, *_):
        sum_dy_xmu = (dy * (x - mean)).sum(0)
        return dy.sum(0), sum_dy_xmu, sum_dy_xmu * invstd, dy.sum(0)

    def backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
        means = (sum_dy + (x - mean) * invstd**2 * sum_dy_xmu) / counts.sum()
        return (dy - means) * invstd * weight

    torch.batch_norm_stats, torch.batch_norm_gather_stats_with_counts = stats, gather_stats
    torch.batch_norm_elemt = lambda x, w, b, mean, invstd, eps: (x - mean) * invstd * w + b
    torch.batch_norm_backward_reduce = backward_reduce
    torch.batch_norm_backward_elemt = backward_elemt
