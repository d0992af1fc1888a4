"""OpenAI's requests and answers. Reading a request imports no MLX and no web framework."""
