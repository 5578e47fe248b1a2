"""Reads which GPUs the CUDA kernels in a binary were compiled for. Runs nothing."""
