"""The peak FLOP/s of GPUs, for dense matrices with float32 accumulation.

Datasheets often lead with the figure for 2:4 sparse matrices, which is twice the one here.
"""

import re
from typing import NamedTuple

import torch

from torchfast.flops.report import FlopReport


class Gpu(NamedTuple):
    name: str  # a regular expression for the whole name that torch reports, without the maker
    gibibytes: float | None  # of memory; None where the name does not tell
    float32: float  # TFLOP/s, as are the next three
    tf32: float | None
    half: float  # float16, and bfloat16 on the GPUs that have TF32
    float8: float | None
    source: str

    def peak(self, dtype: torch.dtype, convolutions: float = 0.0) -> float | None:
        """Returns the peak FLOP/s in `dtype`, or None if it is not known.

        float32 follows torch's separate TF32 flags for matmuls and convolutions, weighted by
        `convolutions`, the convolutions' share of the FLOPs.
        """
        if dtype == torch.float32:
            products, convs = (
                self.tf32 if self.tf32 and flags.fp32_precision == "tf32" else self.float32
                for flags in (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
            )
            return 1e12 * products * convs / (convolutions * products + (1 - convolutions) * convs)
        halves = {torch.float16: self.half, torch.bfloat16: self.tf32 and self.half}
        peak = halves.get(dtype, self.float8 if str(dtype).startswith("torch.float8") else None)
        return peak and 1e12 * peak


_H100, _H100_PAPER = (66.9, 494.7, 989.4, 1978.9), "NVIDIA H100 architecture whitepaper"
_A100 = 19.5, 156, 312, None, "NVIDIA A100 datasheet"
_GPUS = [
    Gpu(r"V100-SXM2.*", None, 15.7, None, 125, None, "NVIDIA V100 datasheet"),
    Gpu(r"V100-PCIE.*", None, 14, None, 112, None, "NVIDIA V100 datasheet"),
    Gpu(r"T4", 15, 8.1, None, 65, None, "NVIDIA T4 datasheet"),
    Gpu(r"A100([- ](SXM4|PCIE|\d+GB))*", None, *_A100),
    Gpu(r"A10", 22, 31.2, 62.5, 125, None, "NVIDIA A10 datasheet"),
    Gpu(r"A10G", 22, 35, 35, 70, None, "public tables for 16 bits; half of that in float32"),
    Gpu(r"A40", 44, 37.4, 74.8, 149.7, None, "NVIDIA A40 datasheet"),
    Gpu(r"L4", 22, 30.3, 60, 121, 242, "NVIDIA L4 datasheet"),
    Gpu(r"L40S", 44, 91.6, 183, 362, 733, "NVIDIA L40S datasheet"),
    Gpu(r"H100( 80GB HBM3)?", 79, *_H100, _H100_PAPER),
    Gpu(r"H100 PCIe", 79, 51.2, 378, 756, 1513, _H100_PAPER),
    Gpu(r"H100 NVL", 93, 60, 417.5, 835.5, 1670.5, "NVIDIA H100 datasheet"),
    Gpu(r"H200 NVL", 139, 60, 417.5, 835.5, 1670.5, "NVIDIA H200 datasheet"),
    Gpu(r"H200", 139, *_H100, "NVIDIA H200 datasheet"),
    Gpu(r"GH200 144G HBM3e", 139, *_H100, "it reports the H100's cores and clock"),
    Gpu(r"GH200( (96|120|480)GB)?( HBM3)?", 94, *_H100, "it reports the H100's cores and clock"),
    Gpu(r"B200", 178, 75, 1100, 2250, 4500, "NVIDIA Blackwell datasheet, HGX B200"),
    Gpu(r"GB200", 184, 80, 1250, 2500, 5000, "NVIDIA Blackwell datasheet, GB200 NVL72"),
    Gpu(r"RTX 3090", 23.5, 35.6, 35.6, 71, None, "NVIDIA Ampere GA102 whitepaper"),
    Gpu(r"RTX 4090", 23.5, 82.6, 82.6, 165.2, 330.3, "NVIDIA Ada architecture whitepaper"),
    Gpu(r"RTX 5090", 31, 104.8, 104.8, 209.5, 419, "public tables; the ratios of the RTX 4090"),
    Gpu(r"MI300X( OAM| VF)?", 191, 163.4, 653.7, 1307.4, 2614.9, "AMD Instinct MI300X datasheet"),
]
_MAKER = r"((NVIDIA|Tesla|GeForce|AMD|Instinct) )*"
_ASK = "give the dense FLOP/s of one device as a number, such as peak=312e12"


def gpu_named(name: str) -> Gpu | None:
    name = re.sub(r"(?i)(?<=RTX)(?=\d)", " ", name)
    matches = (gpu for gpu in _GPUS if re.fullmatch(_MAKER + gpu.name, name, re.IGNORECASE))
    return next(matches, None)


def peak_of(
    device: torch.device | str | int | None, dtype: torch.dtype, convolutions: float = 0.0
) -> float:
    """Returns the peak FLOP/s in `dtype` of a GPU, by default the current one.

    `convolutions` is the share of the FLOPs that are in convolutions, which have their own TF32
    flag. Raises ValueError if `device` is no GPU, or its peak is not known.
    """
    is_gpu = device is None or isinstance(device, int) or torch.device(device).type == "cuda"
    if not (is_gpu and torch.cuda.is_available()):
        raise ValueError(f'peak="auto" knows only GPUs; {_ASK}')
    gpu = gpu_named(name := torch.cuda.get_device_name(device))
    if peak := gpu and gpu.peak(dtype, convolutions):
        return peak
    raise ValueError(f"the peak of {name} in {dtype} is not known; {_ASK}")


def share_of_convolutions(cost: object) -> float:
    """Returns the convolutions' share of a report's FLOPs, or 0 if `cost` is not a report."""
    if not isinstance(cost, FlopReport) or not cost.hardware_flops:
        return 0.0
    own = (each.hardware_flops for name, each in cost.by_operator.items() if "conv" in name)
    return sum(own) / cost.hardware_flops
