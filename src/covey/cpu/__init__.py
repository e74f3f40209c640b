"""Kernels for x86 CPUs, compiled on first use. Each has a PyTorch twin, which serves wherever it cannot."""
