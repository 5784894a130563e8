"""The NVIDIA back end, on PyTorch's current stream."""

import importlib

import torch

from xpufuse.backends.gpu import GpuBackend

OLDEST_CAPABILITY = (7, 5)


class CudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self) -> None:
        if torch.version.cuda is None or not torch.cuda.is_available():
            raise ImportError("this PyTorch sees no NVIDIA GPU")
        super().__init__(importlib.import_module("xpufuse._cuda"))
        for index in range(torch.cuda.device_count()):
            if torch.cuda.get_device_capability(index) < OLDEST_CAPABILITY:
                raise ImportError(f"{torch.cuda.get_device_name(index)} is older than sm_75")
            try:
                self.make_stream(index, 0, self.kernels.Allocator(bytearray))
            except RuntimeError as error:  # Such as a driver that is older than the toolkit.
                raise ImportError(str(error)) from error
        self.detail = torch.cuda.get_device_name()

    def current_queue(self, device_index: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device_index)

    def make_stream(self, device_index: int, queue: int, allocator: object) -> object:
        return self.kernels.make_stream(device_index, queue, allocator)
