"""The device, its precision, memory and kernels, and the disk."""
