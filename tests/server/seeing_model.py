"""A Llama that takes images. mlx-lm's one model that does so runs only on Metal."""

import mlx.core as mx
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs
PATCH = 257


class Model(llama.Model):
    def embed_inputs(self, inputs, *, pixel_values):
        """Each patch token's embedding is the first image's mean colour, over and over."""
        embeddings = self.model.embed_tokens(inputs)
        colour = mx.tile(pixel_values[0].mean(axis=(1, 2)), 11)[: embeddings.shape[-1]]
        return mx.where((inputs == PATCH)[:, None], colour, embeddings)
