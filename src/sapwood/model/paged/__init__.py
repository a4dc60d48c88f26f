"""The sampler's passes on a GPU: a cache in pages, which attention reads in place, and CUDA graphs."""
