"""Tests that an older library cannot pass, each with what that library lacks."""

import functools
import re
from importlib import metadata

# The library, a version that has what is needed, the reason, and a pattern for the tests' names.
LIMITS = [
    ("transformers", (5,), "early exit", r"hf/.*early exit"),
    ("transformers", (5,), "a prompt lookup that heeds processors", r"stop_string\[\d+-lookup"),
    (
        "mlx-lm",
        (0, 32),
        "the server",
        r"test_a_path_that_is_no_folder_is_named_as_such\[argv1|released/.*(server\.|serve\b)",
    ),
    (
        "transformers",
        (5,),
        "a config that knows these settings, and tells them from its defaults",
        r"test_what_would_be_ignored_is_refused_by_name"
        r"\[(top_h|top_k-50|do_sample|assistant_ensemble_weight|cache_implementation)",
    ),
    (
        "transformers",
        (5,),
        "a Whisper that reports its progress",
        r"hf/test_own_generate.py::(?!.*(blip|an_older_whisper))",
    ),
    ("mlx-lm", (0, 32), "make_sampler's present defaults", r"peers/test_mlx_lm.py::test_signature"),
    ("mlx", (0, 32, 1), "what the Metal back end uses", r"mlx_lm/.*test_on_a_gpu"),
    (
        "mlx-lm",
        (0, 32),
        "the batch interface that these tests call",
        r"test_the_result_is_that_of_mlx_lm|test_a_batch_that_others_join_and_leave"
        r"|test_greedy_is_mlx_lm_s_with_a_draft_and_in_a_batch"
        r"|test_a_pair_refuses_to_be_shared_or_split",
    ),
    (
        "mlx-lm",
        (0, 32),
        "a plain loop that shows the whole prompt, as these tests give no prompt=",
        r"test_plain_and_streamed\[(history|hook)|test_an_unseeded_request_tells_the_seed"
        r"|test_a_request_resumes_with_the_tokens_of_one_run\[False-(history|hook)"
        r"|test_the_answer_follows_thinking_that_the_prompt_opened"
        r"|test_a_pair_refuses_a_second_prompt|test_a_prompt_that_is_not_the_request_s_is_refused"
        r"|released_tokens\[in_mlx_lm\.pair(_with_history_or_memory)?\]",
    ),
    (
        "mlx-lm",
        (0, 32),
        "the markers, end tokens and tool parsers that these tests compare with",
        r"markers_that_mlx_lm_finds\[tokens[24]|test_the_end_tokens_are_those_of_the_tokenizer_"
        r"|test_the_format_is_the_one_that_mlx_lm_finds|mlx_lm_reads_alike\[mistral-True",
    ),
    (
        "mlx-lm",
        (0, 32),
        "a draft loop that shows only the prompt's last token",
        r"test_any_number_of_draft_tokens\[\w+-0\]|test_the_one_case_that_hides_the_position"
        r"|test_a_history_without_its_prompt_is_warned_of"
        r"|test_a_processor_sees_the_prompt_with_a_draft_or_a_cache",
    ),
]


@functools.cache
def is_older(library, version):
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(library)))) < version
    except metadata.PackageNotFoundError:
        return False


def why_skipped(item):
    for library, version, reason, pattern in LIMITS:
        if is_older(library, version) and re.search(pattern, item.nodeid):
            return f"needs {library} {'.'.join(map(str, version))} for {reason}"
    return None
