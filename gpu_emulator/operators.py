"""Give each of torch's CUDA operators a result.

An operator first runs its real host code as a dry run, in which no kernel does anything. That
makes torch's own checks, allocations and waits. Then the CPU's kernel runs on the same memory.
"""

import ctypes
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpu_emulator import cuda_only, native

# torch's own code does all the work of these. One that does launch a kernel raises.
_LEFT_ALONE = re.compile(
    r"empty|resize|set_|as_strided|view|_reshape_alias|unfold$|record_stream|_local_scalar_dense"
    r"|is_set_to|is_pinned|_pin_memory|_efficientzero|_resize_output|_copy_from|_nested|_sparse"
    r"|_to_sparse|_embedding_bag_backward"
)
# The host code of these reads a kernel's result, which is a wait for the device.
_WAITING = re.compile(r"nonzero$|masked_select|_?unique|bincount|equal|repeat_interleave|histc")
# These wait if an index is a mask, or comes from the host.
_INDEXING = re.compile(r"index$|_index_put")
# These call cuBLAS, CUB and the like, which need a real driver.
_IN_LIBRARIES = re.compile(
    r"_?addmm|mm|bmm|baddbmm|addbmm|addmv|mv|v?dot|.*conv|.*linalg|_fft|sort|topk|cumsum"
    r"|embedding_dense|randperm|multinomial"
)
# A dry run may fail over a result that it has not got. These errors are real.
_REAL_ERROR = re.compile(
    r"same device|device type|to be on|is on cpu|must be on|CUDA tensor|same dtype"
    r"|not implemented for|deterministic|out of memory|synchronizing CUDA",
    re.IGNORECASE,
)

_aten: Any = torch.ops.aten
# The operators on sparse gradients that launch kernels of their own.
_SPARSE = (_aten._coalesce.default, _aten.add.Tensor, _aten.add_.Tensor, _aten.sparse_mask.default)

_NOT_SUPPORTED = 801  # the error of a kernel that is launched outside a dry run
_CPU = torch.device("cpu")
_C: Any = torch._C
_thread = threading.local()
_random_lock = threading.Lock()
_holding_gil = ctypes.PyDLL(None)  # quicker, for calls that never wait
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def install() -> None:
    """torch calls this at the end of its import."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for operator in [_Operator(op) for op in _cuda_operators()]:
            library.impl(operator.op, operator, "CUDA", with_keyset=True, allow_override=True)
        for op in _SPARSE:
            library.impl(op, partial(_through_host, op), "SparseCUDA", allow_override=True)
        for name, function in cuda_only.COMPOSITES.items():
            library.impl(name, function, "AutogradCUDA", allow_override=True)
    _C._set_cudnn_enabled(False)
    torch.backends.mha.set_fastpath_enabled(False)  # which takes nested tensors
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _cuda_operators() -> Iterator[Any]:
    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or _LEFT_ALONE.match(name):
            continue
        if rest == "copy_" or _C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
            yield getattr(getattr(_aten, name), overload or "default")


class _Operator:
    """The CUDA kernel of one overload."""

    def __init__(self, op: Any) -> None:
        self.op, self._real = op, torch.library.get_kernel(op, "CUDA")
        self._name = name = op._schema.name.removeprefix("aten::")
        self._on_cpu = cuda_only.KERNELS.get(name, op)
        self._has_dry_run = not any(p.match(name) for p in (_WAITING, _INDEXING, _IN_LIBRARIES))

    def __call__(self, keys: Any, *args: Any, **keywords: Any) -> Any:
        if getattr(_thread, "is_dry_run", False):  # another operator's host code calls this one
            return self._run_host_code(keys, args, keywords)
        if _holding_gil.cudaPeekAtLastError() == _NOT_SUPPORTED:  # not all host code looks
            _holding_gil.cudaGetLastError()
            raise RuntimeError("An earlier operation is not supported by the emulator.")
        leaves: list[Any] = []
        _map(leaves.append, (args, keywords))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        device = _device_of(tensors, keywords)
        if self._has_dry_run:
            self._dry_run(keys, args, keywords)
        else:
            self._check_like_host_code(tensors, args, device)
        for index in {device.index, *(t.device.index for t in tensors if t.is_cuda)}:
            stream = ctypes.c_void_p(_C._cuda_getCurrentRawStream(index))
            native.emulator_catch_up(stream, index)
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        with (
            _C._AutoDispatchBelowADInplaceOrView(),
            _C._DisableAutocast(),
            _C.DisableTorchFunction(),
            _drawing_from(keywords.get("generator"), device) if is_random else nullcontext(),
        ):
            return self._compute(args, keywords, tensors, device)

    def _run_host_code(self, keys: Any, args: Any, keywords: Any) -> Any:
        # On its way to Python, a number that stood for a tensor has become a number again.
        wrapped = [
            torch.tensor(value, device=_CPU)
            if isinstance(value, int | float | complex) and str(argument.type) == "Tensor"
            else value
            for value, argument in zip(args, self.op._schema.arguments, strict=False)
        ]
        return self._real.call_boxed(keys, *wrapped, **keywords)

    def _dry_run(self, keys: Any, args: Any, keywords: Any) -> None:
        if self._name.startswith("_foreach"):  # whose tensors on the CPU would really be changed
            args = _map(lambda x: x.clone() if isinstance(x, Tensor) and x.is_cpu else x, args)
        _thread.is_dry_run = True
        _holding_gil.emulator_set_dry_run(True)
        try:
            self._run_host_code(keys, args, keywords)
        except Exception as error:
            if _REAL_ERROR.search(str(error)) or _holding_gil.emulator_sticky_error():
                raise
        finally:
            _thread.is_dry_run = False
            _holding_gil.emulator_set_dry_run(False)

    def _check_like_host_code(self, tensors: list[Tensor], args: Any, device: torch.device) -> None:
        stream = torch.cuda.current_stream(device)
        stream.query()  # raises a sticky error
        if _INDEXING.match(self._name):
            indices = [index for index in args[1] if index is not None and index.ndim]
            waits = any(index.is_cpu or index.dtype == torch.bool for index in indices)
        else:
            waits = bool(_WAITING.match(self._name))
            if any(tensor.device != device and tensor.ndim for tensor in tensors):
                raise RuntimeError(f"Expected all tensors to be on the same device ({self._name})")
        if waits:
            stream.synchronize()

    def _compute(self, args: Any, keywords: Any, given: list[Tensor], device: torch.device) -> Any:
        originals = {id(tensor): tensor for tensor in given}  # by what the CPU's kernel sees

        def to_host(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.is_cuda:
                originals[id(view := _host_view(leaf))] = leaf
                return view
            if isinstance(leaf, torch.device):
                return _CPU
            return None if isinstance(leaf, torch.Generator) else leaf

        def to_device(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if id(leaf) in originals:
                return originals[id(leaf)]
            result = torch.empty_like(leaf, device=device)
            _host_view(result).copy_(leaf)
            return result

        host_args, host_keywords = _map(to_host, (args, keywords))
        # A view cannot grow, and no dry run has given these outputs their sizes.
        outputs = () if self._has_dry_run else self.op._schema.arguments
        unsized = [argument.name for argument in outputs if argument.is_out]
        for name in unsized:
            host_keywords[name] = torch.empty(0, dtype=keywords[name].dtype, device=_CPU)
            originals[id(host_keywords[name])] = keywords[name]
        result = self._on_cpu(*host_args, **host_keywords)
        for name in unsized:
            values = host_keywords[name]
            _host_view(keywords[name].resize_(values.shape)).copy_(values)
        return _map(to_device, result)


def _through_host(op: Any, first: Tensor, *others: Any, **keywords: Any) -> Tensor:
    with _C._AutoDispatchBelowADInplaceOrView():
        on_host = _map(lambda x: x.cpu() if isinstance(x, Tensor) else x, (first, *others))
        result: Tensor = op(*on_host, **keywords)
        return first.copy_(result) if op._schema.is_mutable else result.to(first.device)


def _device_of(tensors: list[Tensor], keywords: dict[str, Any]) -> torch.device:
    device = next((t.device for t in tensors if t.is_cuda), keywords.get("device"))
    if device is None or device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _host_view(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    same = _C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Not by a nested function, whose cycle would keep the tensors' memory until a collection."""
    if type(value) is dict:
        return {name: _map(function, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value)


@contextmanager
def _drawing_from(generator: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """The CPU's kernel draws numbers that follow from the CUDA generator's seed and offset."""
    # Through a second handle, since `set_offset` on the first would restart cuDNN's RNN dropout.
    generator = (generator or torch.cuda.default_generators[device.index]).graphsafe_get_state()
    with _random_lock, torch.random.fork_rng(devices=[]):
        position = generator.initial_seed(), generator.get_offset()
        torch.default_generator.manual_seed(hash(position) % 2**63)
        generator.set_offset(position[1] + 4)
        yield
