"""Numba kernels. They release the GIL, and the threads of a crew run them on all cores."""
