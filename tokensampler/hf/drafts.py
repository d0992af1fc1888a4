"""How transformers' assisted generation shows itself to a logits processor."""

import inspect

import torch
from transformers import PreTrainedModel, StopStringCriteria
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

# Besides assistant_model=, each of these makes generate draft tokens and then verify them.
DRAFT_SETTINGS = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")

# An older prompt lookup drafts without asking the logits processors what is forbidden.
LOOKUP_ASKS = "logits_processor" in inspect.signature(PromptLookupCandidateGenerator).parameters


def share_ids(assistant: PreTrainedModel, model: PreTrainedModel) -> bool:
    """Whether they have the same tokenizer, by transformers' own rule."""
    first, second = (each.config.get_text_config().vocab_size for each in (assistant, model))
    return bool(first == second)


def asks_what_is_forbidden(scores: torch.Tensor) -> bool:
    """Prompt lookup sends ones to see which tokens come back masked. A draw would mask all.

    Earlier processors may have changed some of the ones.
    """
    return bool(2 * (scores == 1).sum() > scores.numel())


def without_stops(
    stops: StopStringCriteria | None, ids: torch.Tensor, scores: torch.Tensor, tried: torch.Tensor
) -> torch.Tensor:
    """A draft's scores, less those of the tokens tried that would complete a stop string.

    transformers looks for a stop string only at the end of each round of accepted drafts. If no
    draft may complete one, the model has to, and that ends the round.
    """
    if stops is None:
        return scores
    recent = ids[:, -stops.maximum_token_len :].expand(len(tried), -1)
    completes = stops(torch.cat([recent, tried[:, None]], dim=1), None)
    return scores.index_fill(1, tried[completes], -torch.inf)
