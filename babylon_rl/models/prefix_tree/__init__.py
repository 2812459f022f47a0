"""A forward pass that computes each shared prefix once, and its kernels."""
