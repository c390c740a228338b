"""The only code that differs by device.

Each module here takes tensors and runs either its Numba twin in `cpu/` or its CUDA twin in `cuda/`,
on the current stream. Tensors are contiguous, and PyTorch or NumPy allocates all of them.
"""
