"""A tiny random transformers Llama, and a generation loop written out."""

import pytest

from tests.support.tiny_models import EOS, VOCAB_SIZE


def tiny_model(seed=0, vocab_size=VOCAB_SIZE):
    """float64, so that padding and drafts leave the float32 scores as they are."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=EOS,
    )
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config).double().eval()
    if transformers.__version__.startswith("4."):  # its prompt lookup fails on None
        model.generation_config.eos_token_id = []
    return model


def with_fixed_scores(model, scores):
    """The model, but with these scores by id after any context, and -30 for the other ids."""

    def fixed(module, inputs, logits):
        logits = logits.new_full(logits.shape, -30)
        logits[..., list(scores)] = logits.new_tensor(list(scores.values()))
        return logits

    model.get_output_embeddings().register_forward_hook(fixed)
    return model


def abc_model():
    return with_fixed_scores(tiny_model(), {ord("a"): 3, ord("b"): 2, ord("c"): 1})


def by_hand(model, sampler, prompt, steps, **keys):
    """The oracle: no cache, no padding and no generate()."""
    import torch

    ids, state = list(prompt), None
    for position in range(steps):
        with torch.no_grad():
            scores = model(torch.tensor([ids])).logits[0, -1]
        draw = sampler.draw(scores, position=position, tokens=ids, state=state, **keys)
        ids, state = [*ids, int(draw.token)], draw.state
    return ids[len(prompt) :]
