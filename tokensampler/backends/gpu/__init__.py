"""What Metal and CUDA share: kernels, programs, the sequence of dispatches and the self-check."""
