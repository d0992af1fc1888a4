import pytest

from tests.support.tiny_models import tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def thinker():
    """The same with tokens of several bytes: <think> is 257, and </think> is 258."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", '{"', '": ', "true", '"}', "ab", "12"])
    return tokenizer
