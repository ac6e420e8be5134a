"""What one rank's device can do, and the makers' figures for some GPUs."""

from dataclasses import dataclass

_GIB = 1 << 30
OF_PEAK = 0.65  # of a data sheet's rate, which large products reach


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Rates are those that training reaches, each a second."""

    name: str
    on_cpu: bool = False
    memory: float  # bytes: of a GPU, or of the host that CPU ranks share
    host_memory: float
    devices_per_host: int  # GPUs, or cores
    flops: dict[str, float]  # of matrix products, by precision; on a CPU, of one core
    bandwidth: float  # bytes read and written in its memory
    within_host: float  # bytes that a rank sends to its neighbours
    between_hosts: float
    to_host: float = 0.0  # bytes between a GPU and the host's memory


def _gpu(name: str, gib: float, tflops: tuple[float, float], *gigabytes: float) -> Hardware:
    """From the data sheet: dense 16-bit and fp32 rates, then bytes each way, as in `Hardware`."""
    bandwidth, within, between, to_host = (each * 1e9 * 0.8 for each in gigabytes)
    narrow, wide = (each * 1e12 * OF_PEAK for each in tflops)
    return Hardware(
        name=name,
        memory=gib * _GIB,
        host_memory=1024 * _GIB,
        devices_per_host=8,
        flops={"bf16": narrow, "fp16": narrow, "fp32": wide},
        bandwidth=bandwidth,
        within_host=within,
        between_hosts=between,
        to_host=to_host,
    )


GPUS = {
    each.name: each
    for each in (
        _gpu("h100", 79, (989, 67), 3350, 450, 50, 64),
        _gpu("h200", 139, (989, 67), 4800, 450, 50, 64),
        _gpu("a100-80gb", 79, (312, 19.5), 2039, 300, 25, 32),
        _gpu("a100-40gb", 39, (312, 19.5), 1555, 300, 25, 32),
        _gpu("l40s", 44, (362, 91), 864, 32, 12, 32),
        _gpu("rtx4090", 23, (165, 82), 1008, 16, 1.25, 32),
    )
}
