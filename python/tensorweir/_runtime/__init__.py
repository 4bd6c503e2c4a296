"""The engine, binding by block, and PyTorch's CUDA side. README.md is the guide."""
