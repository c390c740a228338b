"""The CPU kernels, compiled by Numba. They release the GIL, so a thread pool runs them on all cores."""
