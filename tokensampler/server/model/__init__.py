"""Loading a model, preparing a request for it, and running mlx-lm's loops."""
