"""What makes a model fast on a CUDA GPU. Only `tuning` and `tiles` can be imported without Triton."""
