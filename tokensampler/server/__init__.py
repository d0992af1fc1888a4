"""`tokensampler serve`: an OpenAI-compatible server on mlx-lm's models. Nothing here is public.

`fields` and `sampling` read a request's sampling fields, and import no MLX and no web framework.
"""
