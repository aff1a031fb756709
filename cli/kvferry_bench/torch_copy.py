"""torch as a baseline: index_select on one side, and index_copy_ on the other."""

import importlib
import importlib.util

from kvferry_bench.figures import Shape, seconds


def installed(with_gpu: bool = False) -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    return not with_gpu or bool(importlib.import_module("torch").cuda.is_available())


class TorchCopy:
    """Blocks pass through a stage, which is page-locked if the device is a GPU."""

    def __init__(self, device: str, shape: Shape, blocks: int, count: int) -> None:
        self._torch = torch = importlib.import_module("torch")
        size = shape.segments, blocks, shape.segment_bytes // 8
        self._device = torch.ones(size, dtype=torch.int64, device=device).transpose(0, 1)
        self._host = torch.ones(self._device.shape, dtype=torch.int64)
        self._stage = torch.empty_like(self._host[:count], pin_memory=self._device.is_cuda)

    def rate(self, to_host: bool) -> float:
        """In GB/s."""
        torch, device, host, stage = self._torch, self._device, self._host, self._stage
        here, there = (torch.randperm(len(host))[: len(stage)] for _ in range(2))
        there = there.to(device.device)

        def offload() -> None:
            if device.is_cuda:
                stage.copy_(device.index_select(0, there))
            else:
                torch.index_select(device, 0, there, out=stage)
            host.index_copy_(0, here, stage)

        def load() -> None:
            torch.index_select(host, 0, here, out=stage)
            device.index_copy_(0, there, stage.to(device.device))
            device[0, 0, 0].item()  # waits for a GPU

        return float(stage.nbytes / seconds(offload if to_host else load) / 1e9)
