"""`tokensampler serve`: an OpenAI-compatible server on mlx-lm's models. Nothing here is public.

`http` takes requests, `schema` reads and answers them in OpenAI's terms, and `model` runs them.
"""
