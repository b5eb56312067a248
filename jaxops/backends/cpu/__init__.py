"""The kernels in csrc/."""
