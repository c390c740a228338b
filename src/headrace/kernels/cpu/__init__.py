"""Numba kernels. They release the GIL, and the threads of a thread pool run them on all cores."""
