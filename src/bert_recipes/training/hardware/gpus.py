"""Lists the memory and peak speed of common GPUs, for `plan` and for a run's FLOP utilisation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    gib: float  # The memory that the driver reports.
    tflops: float  # The maker's figure for dense 16-bit matrix products that accumulate in fp32.
    fp32_tflops: float  # The figure for TF32 if the GPU has it, since Composer switches it on.
    has_bf16: bool = True
    only_stack: str | None = None  # The other stack's torch has no kernels for it.

    def peak(self, precision: str) -> float:
        """Returns the peak FLOP per second in this precision."""
        return 1e12 * (self.fp32_tflops if precision == "fp32" else self.tflops)


GPUS = {
    "t4": Gpu(15, 65, 8.1, has_bf16=False),
    "v100-16gb": Gpu(16, 125, 15.7, has_bf16=False, only_stack="locked"),
    "v100-32gb": Gpu(32, 125, 15.7, has_bf16=False, only_stack="locked"),
    "a10g": Gpu(22, 70, 35),
    "l4": Gpu(22, 121, 60),
    "rtx-4090": Gpu(24, 165, 83),
    "a100-40gb": Gpu(40, 312, 156),
    "a100-80gb": Gpu(80, 312, 156),
    "h100": Gpu(79, 989, 495),  # SXM
    "h200": Gpu(140, 989, 495),
    "rtx-5090": Gpu(31, 209.5, 104.8, only_stack="latest"),
    "b200": Gpu(178, 2250, 1125, only_stack="latest"),  # HGX
}
_OTHER_NAMES = {
    "v100": "v100-16gb",
    "a100": "a100-40gb",
    "h100-80gb": "h100",
    "rtx4090": "rtx-4090",
    "4090": "rtx-4090",
    "rtx5090": "rtx-5090",
    "5090": "rtx-5090",
}


def gpu_key(name: str) -> str:
    """Returns the spelling of `name` that `GPUS` uses. A GPU that comes in two sizes is taken to be the smaller."""
    key = "-".join(name.lower().split())
    return _OTHER_NAMES.get(key, key)


def by_device_name(name: str) -> Gpu | None:
    """Returns the GPU that the driver calls `name`, or None. Its speed is right, but its memory size may not be."""
    words = name.lower().replace("-", " ").split()
    if {"pcie", "nvl"} & {*words} and {"h100", "h200"} & {*words}:
        return None  # These are slower than the SXM forms in the table.
    return next((GPUS[key] for key in map(gpu_key, words) if key in GPUS), None)
