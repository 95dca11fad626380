"""Builds the mock driver, and runs commands under it.

`python tests/mock_gpu/driver.py h100 train RECIPE key=value` runs one by hand, and leaves counts.json.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_paths()["purelib"])
CUDA_CALL = re.compile(r"\b(?:cuda[A-Z]|cublas[A-Z]|cu[A-Z])\w+")


def _output(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True).stdout


def build(folder):
    """Writes libcuda.so.1 into `folder`. Each call that torch or Triton makes and driver.c lacks reports success."""
    headers = ["nvidia/cuda_runtime/include", "nvidia/cu13/include", "triton/backends/nvidia/include"]
    includes = [f"-isystem{PACKAGES / path}" for path in headers]
    _output("gcc", "-O1", "-fPIC", "-Wall", "-c", HERE / "driver.c", "-o", folder / "driver.o", *includes)
    libraries = [
        PACKAGES / f"torch/lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
    ]
    callers = [_output("nm", "-D", "-u", *libraries)]
    callers += [path.read_text() for path in (PACKAGES / "triton/backends/nvidia").glob("driver.*")]
    written = CUDA_CALL.findall(_output("nm", "--defined-only", folder / "driver.o"))
    others = sorted({name for text in callers for name in CUDA_CALL.findall(text)} - {*written})
    (folder / "others.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in others))
    parts = [folder / "driver.o", folder / "others.c"]
    _output("gcc", "-shared", "-fPIC", *parts, "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def variables(driver, card):
    """The environment of a process that sees `card`. What it compiles stays out of the machine's caches."""
    return {
        "MOCK_GPU": card,
        "LD_PRELOAD": str(driver / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(driver),
        "TRITON_CACHE_DIR": str(driver / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(driver / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def command_line(commands):
    """Runs each of `commands` in one process. The counts of its steps go to counts.json, under its key."""
    return [sys.executable, str(HERE / "counted.py"), json.dumps(commands, default=str)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        mocked = {**os.environ, **variables(build(Path(scratch)), sys.argv[1])}
        sys.exit(subprocess.run(command_line({"run": sys.argv[2:]}), env=mocked, check=False).returncode)
