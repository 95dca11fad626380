"""Prints the stack that `make` installs into a new environment, and after it the reason. Any Python 3 runs this.

Its argument is a Python that the latest stack supports. Without one, there is none on this machine.
"""

import platform
import shutil
import subprocess
import sys

OLDEST_DRIVER = 580  # For CUDA 13.
OLDEST_CARD = 7.5  # The latest torch has no kernels for a lower compute capability.
NEWEST_CARD_OF_LOCKED = 9.0


def ask_driver(field):
    """Returns a number for each GPU. There are none without a driver, or where it is too old to know the field."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=" + field, "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return [
        float(".".join(word.split(".")[:2]))
        for word in answer.stdout.split()
        if not answer.returncode and word[0].isdigit()
    ]


def choose(has_new_python):
    drivers, cards = ask_driver("driver_version"), ask_driver("compute_cap")
    has_old_driver = drivers and min(drivers) < OLDEST_DRIVER
    if drivers and (platform.machine() != "x86_64" or max(cards, default=0) > NEWEST_CARD_OF_LOCKED):
        update = f" Update the driver to {OLDEST_DRIVER} or later, or CUDA will not start." if has_old_driver else ""
        return "latest", "the locked torch cannot use this GPU." + update
    if cards and min(cards) < OLDEST_CARD:
        return "locked", f"the latest torch has no kernels for this GPU, whose compute capability is {min(cards)}."
    if has_old_driver:
        return "locked", f"the NVIDIA driver is {int(min(drivers))}, and the latest torch needs {OLDEST_DRIVER}."
    if not has_new_python:
        return "locked", "the latest stack needs Python 3.11 to 3.13."
    return "latest", "it is the default."


if __name__ == "__main__":
    print(*choose(has_new_python=len(sys.argv) > 1))
