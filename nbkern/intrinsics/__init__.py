"""What kernels are built from. Each intrinsic has a twin that does the same on Numba's simulator."""
