"""The kernels: the only code that is written once for the CPU and once for the GPU.

Each module here takes tensors and runs either its Numba version in `cpu/` or its CUDA version in `cuda/`,
on the current stream. Tensors are contiguous, and PyTorch or NumPy allocates all of them.
"""
