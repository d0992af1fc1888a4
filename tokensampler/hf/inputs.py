"""Changes to a model's inputs: several copies of each prompt, and the text of an earlier run."""

import torch

from tokensampler.hf.settings import GenerateKeywords, id_list
from tokensampler.settings import SAMPLING_SETTINGS

# Inputs whose first axis is the prompts in every model, and arguments that are no model's input.
_BY_PROMPT = {
    *("inputs", "input_ids", "inputs_embeds", "attention_mask", "token_type_ids"),
    *("decoder_input_ids", "decoder_attention_mask"),
}
_LOOP_ARGUMENTS = {"logits_processor", "stopping_criteria", "streamer", "tokenizer", "synced_gpus"}
_WAY_ROUND = "append the ids yourself, and pass generated= to a SamplerLogitsProcessor"


def repeat_prompts(arguments: GenerateKeywords, copies: int) -> bool:
    """Repeat each prompt for num_return_sequences, and say whether that was possible.

    transformers repeats them only under do_sample, which adds its own draw to each step.
    """
    given, config = arguments.given, arguments.model.generation_config
    names = {name for name, value in given.items() if value is not None}
    inputs = {name for name in names - _LOOP_ARGUMENTS if not hasattr(config, name)}
    if inputs and inputs <= _BY_PROMPT:
        given.update({name: given[name].repeat_interleave(copies, dim=0) for name in inputs})
        given["num_return_sequences"] = 1
        return True
    # Only the model knows how to repeat images and the like.
    given.update(dict.fromkeys(SAMPLING_SETTINGS), do_sample=True)
    return False


def name_of_ids(arguments: GenerateKeywords) -> str:
    """The keyword that holds the prompts, to which `append_generated` can add."""
    name = "input_ids" if arguments["inputs"] is None else "inputs"
    ids = arguments[name]
    if ids is None or ids.is_floating_point() or arguments.model_type in ("whisper", "blip"):
        raise ValueError(f"generated= needs a model whose prompt is token ids: {_WAY_ROUND}")
    return name


def append_generated(arguments: GenerateKeywords, generated: list[tuple[int, ...]]) -> None:
    """Put each row's ids after its prompt, and pad on the left again."""
    given, name = arguments.given, name_of_ids(arguments)
    ids, mask_name = given[name], "attention_mask"
    if arguments.has_encoder:
        if len(set(map(len, generated))) > 1:
            raise ValueError("an encoder-decoder needs generated= of one length for all rows")
        start = id_list(arguments["decoder_start_token_id"]) or id_list(arguments["bos_token_id"])
        starts = ids.new_tensor(start)[:, None].expand(len(ids), 1)
        name, mask_name = "decoder_input_ids", "decoder_attention_mask"
        ids = starts if given.get(name) is None else given[name]
    else:
        for other, value in given.items():
            shape = getattr(value, "shape", ())
            if other not in (name, mask_name) and shape[:2] == ids.shape:
                raise ValueError(f"generated= cannot extend {other} with the prompt: {_WAY_ROUND}")
    mask = arguments.mask_for(ids)
    mask = torch.ones_like(ids) if mask is None else mask.to(ids)
    given[name] = _extended(ids, generated, arguments.pad or 0)
    given[mask_name] = _extended(mask, [(1,) * len(each) for each in generated], 0)


def _extended(values: torch.Tensor, tails: list[tuple[int, ...]], pad: int) -> torch.Tensor:
    longest = max(map(len, tails))
    rows = zip(values.tolist(), tails, strict=True)
    return values.new_tensor([[*[pad] * (longest - len(tail)), *row, *tail] for row, tail in rows])
