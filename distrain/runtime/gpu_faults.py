"""Ask whether this process's GPUs still work. Some CUDA errors last until the process ends."""

from typing import NamedTuple

import torch

# The values of cudaError_t that are sticky.
_OF_HARDWARE = {
    214,  # an ECC error that cannot be corrected
    220,  # the same on NVLink
    226,  # an error that the GPU has contained
    719,  # an unspecified launch failure, as when a GPU falls off the bus
    999,  # unknown
}
_OF_CODE = {
    700,  # an illegal address
    702,  # a kernel that ran too long
    710,  # a failed assertion, as for an index or a label out of range
    *range(714, 719),  # an illegal instruction, a misaligned address, and the like
}


class GpuFault(NamedTuple):
    message: str
    is_hardware: bool  # otherwise the code would do the same again on another GPU


def gpu_fault() -> GpuFault | None:
    """It does not wait for the device, and starts CUDA on no GPU that is not in use."""
    for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        try:
            if torch.cuda.memory_reserved(index):
                torch.cuda.default_stream(index).record_event().query()
        except RuntimeError as error:
            if (code := getattr(error, "error_code", None)) in _OF_HARDWARE | _OF_CODE:
                return GpuFault(str(error).partition("\n")[0], code in _OF_HARDWARE)
    return None
