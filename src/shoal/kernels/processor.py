"""What kernels are chosen by. No timing race decides, so that runs repeat."""

import functools
from pathlib import Path

import torch


@functools.cache
def mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, where oneDNN uses it."""
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
    )
