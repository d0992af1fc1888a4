"""The kit on a model's real scores, for `tokensampler check --model`."""

from importlib.util import find_spec

import numpy as np

from tokensampler.arrays import Array, framework_of, to_numpy
from tokensampler.extras import model_source
from tokensampler.sampler import Sampler
from tokensampler.testing.checks import EDGE, normalized, run_check, run_checks, softmax
from tokensampler.testing.report import Report
from tokensampler.testing.subject import Fault, Subject

TEXT = "The ferry left the harbour an hour late. Am Abend saßen wir noch lange im Garten."
MASK_EVERY = 3  # tokens, for a masked language model
TAIL_MASS = 0.01
MOST_DISTANCE = 1e-6


def check_model(name: str) -> Report:
    """Check our sampler on the scores of a causal or masked language model, by name or folder.

    Raises ImportError without a library to run it, and OSError or ValueError if it does not load.
    """
    scores = _model_scores(name)
    framework = framework_of(scores)
    rows = np.array(to_numpy(framework.float32_copy(scores)))[0]
    if not (rows < np.inf).all() or not np.isfinite(rows.max(axis=-1)).all():
        raise ValueError(f"the model {name!r} gives NaN or infinite scores for plain text")
    row = normalized(rows[softmax(rows).max(axis=-1).argmin()])  # the least certain says most
    rising = np.argsort(row)
    tail = np.zeros(len(row), bool)
    tail[rising[np.cumsum(softmax(row)[rising]) <= TAIL_MASS]] = True

    subject = Subject(Sampler(seed=0, on_invalid="ignore"), framework.name)
    checks = (
        run_check("the reference's tokens", lambda: _same_as_reference(scores)),
        run_check("distance from softmax", lambda: _near_softmax(scores, rows)),
        *run_checks(subject, row, row, tail),
    )
    return Report(f"{name}: {len(row):,} ids, {framework.name} arrays", checks)


def _same_as_reference(scores: Array) -> str:
    ours, reference = (
        to_numpy(Sampler(seed=0, backend=backend)(scores)) for backend in ("auto", "reference")
    )
    if not np.array_equal(ours, reference):
        raise Fault(f"drew {ours.tolist()} for {reference.tolist()}")
    return f"the same for {list(scores.shape)}; {(ours >= EDGE).sum()} of them from id 65,536 on"


def _near_softmax(scores: Array, rows: Array) -> str:
    distance = np.abs(Sampler().probs(scores)[0] - softmax(rows)).sum(axis=-1).max() / 2
    seen = f"total variation up to {distance:.1e}; the limit is {MOST_DISTANCE:g}"
    if not distance < MOST_DISTANCE:
        raise Fault(seen)
    return seen


def _model_scores(name: str) -> Array:
    """[1, positions, V], as the model's library gives them."""
    has_torch, has_mlx_lm = find_spec("torch"), find_spec("mlx_lm")
    if not find_spec("transformers") or not (has_torch or has_mlx_lm):
        raise ImportError("running a model needs the extra tokensampler[mlx] or tokensampler[hf]")
    from transformers import PreTrainedConfig

    name = model_source(name)
    config, _ = PreTrainedConfig.get_config_dict(name)
    if not config:
        raise ValueError(
            f"the model must be a name or a folder with a config.json, but is {name!r}"
        )
    if config.get("is_encoder_decoder"):
        raise ValueError(f"the model must be causal or masked, but {name!r} is an encoder-decoder")
    masked = any(kind.endswith("ForMaskedLM") for kind in config.get("architectures") or ())
    quantized_for_mlx = "quantization" in config
    if has_torch and not quantized_for_mlx:
        return _transformers_scores(name, masked)
    if masked or not has_mlx_lm:
        raise ImportError(f"{name!r} needs the extra tokensampler[{'hf' if masked else 'mlx'}]")
    return _mlx_lm_scores(name)


def _transformers_scores(name: str, masked: bool) -> Array:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    loader = AutoModelForMaskedLM if masked else AutoModelForCausalLM
    model = loader.from_pretrained(name, trust_remote_code=False)
    ids = torch.tensor([tokenizer.encode(TEXT)])
    places = slice(1, -1, MASK_EVERY) if masked else slice(None)
    if masked:
        ids[:, places] = tokenizer.mask_token_id
    with torch.no_grad():
        return model(input_ids=ids).logits[:, places]


def _mlx_lm_scores(name: str) -> Array:
    import mlx.core as mx
    import mlx_lm

    model, tokenizer = mlx_lm.load(name)
    return model(mx.array([tokenizer.encode(TEXT)]))
