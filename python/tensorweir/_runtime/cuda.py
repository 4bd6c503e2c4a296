"""Every call that this package makes to PyTorch's CUDA side. Tests replace the class."""

import torch


class Cuda:
    def __init__(self, device: torch.device) -> None:
        self.ordinal = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", self.ordinal)

    @staticmethod
    def serves(device: torch.device) -> bool:
        """ROCm's devices are called cuda too, but have no CUDA driver."""
        return device.type == "cuda" and torch.version.hip is None

    @staticmethod
    def count() -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def stream(self) -> int:
        return torch.cuda.current_stream(self.ordinal).cuda_stream

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def finish(self) -> None:
        """Waits for every stream."""
        torch.cuda.synchronize(self.ordinal)

    def free_memory(self) -> int:
        """What this process can still allocate, within `set_per_process_memory_fraction`."""
        unused, total = torch.cuda.mem_get_info(self.ordinal)
        counts = torch.cuda.memory_stats_as_nested_dict(self.ordinal)
        reserved, allocated = (
            counts[key]["all"]["current"] for key in ("reserved_bytes", "allocated_bytes")
        )
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.ordinal)
        return max(min(unused + reserved, int(allowed) or total) - allocated, 0)
