"""Each family of the sampling fields that the server and the vLLM plug-in read.

They favour a few letters, so that a short text has repeats on which penalties act, and they keep
the end token away.
"""

BIAS = {str(letter): 5 for letter in b"abcde"} | {"256": -30}
BASE = {"temperature": 1.0, "logit_bias": BIAS}
FAMILIES = {
    "base": {},
    "greedy whatever the cuts": {"temperature": 0, "xtc_probability": 1, "top_k": 5},
    "cuts before the temperature": {"temperature": 3, "top_p": 0.9, "min_p": 0.01, "top_k": 8},
    "typical": {"typ_p": 0.5},
    "epsilon": {"epsilon_cutoff": 0.1},
    "eta": {"eta_cutoff": 0.9},
    "top-h": {"top_h": 0.3},
    "top-n-sigma": {"top_n_sigma": 0.5},
    "fewest kept": {"top_p": 0.1, "min_keep": 2},
    "xtc": {"xtc_probability": 0.7, "xtc_threshold": 0.02},
    "xtc's default": {"xtc_probability": 1},
    "dynamic temperature": {"dynatemp_range": 2, "dynatemp_exponent": 0.5},
    "penalties' default window": {"repetition_penalty": 1.4, "frequency_penalty": 0.4},
    "context sizes": {
        **{"repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 0.5},
        **{"repetition_context_size": 2, "presence_context_size": 4, "frequency_context_size": 0},
    },
    "llama.cpp's window": {"repeat_penalty": 3, "presence_penalty": 2, "repeat_last_n": 3},
    "whole history": {"frequency_penalty": 1, "penalty_window": -1},
    "without the prompt": {"presence_penalty": 4, "penalize_prompt": False},
    "normalized": {"repetition_penalty": 3, "repetition_normalized": True},
    "dry": {"dry_multiplier": 3, "dry_allowed_length": 1, "dry_base": 0},
    "dry's options": {
        **{"dry_multiplier": 2, "dry_allowed_length": 1, "dry_base": 3},
        **{"dry_penalty_last_n": 8, "dry_sequence_breakers": ["a", "bc"]},
    },
    "mirostat": {"mirostat_mode": 2, "mirostat_tau": 1, "mirostat_eta": 0.5},
    "adaptive-p": {"adaptive_target": 0.1, "adaptive_decay": 0.5},
    "order by names": {"samplers": ["temperature", "top_p"], "temperature": 3, "top_p": 0.3},
    "order by letters": {"samplers": "kem", "top_k": 12, "presence_penalty": 3, "top_p": 0.1},
    "bias in pairs and texts": {"logit_bias": [[97, 9], ["xy", 7], [97, -2], ["x", False]]},
    "banned tokens": {"banned_tokens": [97, 98]},
    "allowed tokens": {"allowed_token_ids": list(b"cdxyz")},
    "banned sequences": {"banned_sequences": [[a, b] for a in b"abc" for b in b"acde"]},
    "first token": {"begin_suppress_tokens": list(b"abcde")},
    "bad words": {"bad_words": ["c", "ab", "dd", "ea"]},
    "n-grams": {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 2},
    "min_tokens": {"min_tokens": 6, "logit_bias": {**BIAS, "256": 30}},
}
# These leave the text of "base".
OFF = {
    **{"top_k": -1, "top_p": 0, "min_p": 0, "typical_p": 1, "top_h": 0, "top_n_sigma": -1},
    **{"repetition_penalty": 0, "dry_multiplier": 0, "xtc_probability": 0, "xtc_threshold": 0},
    **{"mirostat": 0, "adaptive_target": -1, "dynatemp_range": 0, "tfs_z": 1, "top_a": None},
}
FIELDS = {name: BASE | fields for name, fields in (FAMILIES | {"off values": OFF}).items()}
PROMPT = "a bad cab, a dead bee: abcab"
