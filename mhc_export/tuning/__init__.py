"""`kernels --tune`: checks and times CUDA schedules on the GPU at hand, and picks the best."""
