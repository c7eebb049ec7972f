"""The native CPU backend: C++ kernels in `src`, and their binding."""
