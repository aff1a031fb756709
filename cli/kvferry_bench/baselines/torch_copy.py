"""torch as a baseline: gather blocks with index_select, then scatter them with index_copy_."""

import importlib
import importlib.util

from kvferry_bench.measurement.shapes import Shape
from kvferry_bench.measurement.timing import wall_seconds


def is_installed(with_gpu: bool = False) -> bool:
    """Return whether torch is installed and, if `with_gpu` is set, can use a GPU."""
    if importlib.util.find_spec("torch") is None:
        return False
    return not with_gpu or bool(importlib.import_module("torch").cuda.is_available())


class TorchCopy:
    """Copies random blocks between a segmented device tensor and a host tensor of whole blocks.

    The blocks pass through a staging buffer, which is page-locked if the device is a GPU.
    """

    def __init__(self, device: str, shape: Shape, pool_blocks: int, transfer_blocks: int) -> None:
        self._torch = torch = importlib.import_module("torch")
        size = shape.segments, pool_blocks, shape.segment_bytes // 8
        self._device = torch.ones(size, dtype=torch.int64, device=device).transpose(0, 1)
        self._host = torch.ones(self._device.shape, dtype=torch.int64)
        self._staging = torch.empty_like(
            self._host[:transfer_blocks], pin_memory=self._device.is_cuda
        )

    def bandwidth(self, to_host: bool) -> float:
        """Copy one transfer's worth of random blocks and return the bandwidth in GB/s."""
        torch, device, host, staging = self._torch, self._device, self._host, self._staging
        host_ids = torch.randperm(len(host))[: len(staging)]
        device_ids = torch.randperm(len(host))[: len(staging)].to(device.device)

        def offload() -> None:
            if device.is_cuda:
                staging.copy_(device.index_select(0, device_ids))
            else:
                torch.index_select(device, 0, device_ids, out=staging)
            host.index_copy_(0, host_ids, staging)

        def onboard() -> None:
            torch.index_select(host, 0, host_ids, out=staging)
            device.index_copy_(0, device_ids, staging.to(device.device))
            device[0, 0, 0].item()  # Reading a value waits for the GPU to finish.

        return float(staging.nbytes / wall_seconds(offload if to_host else onboard) / 1e9)
