"""A tool that cannot work skips its tests with the reason, and fails them in CI."""

import pytest

from tests.support.tools import need_working


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_compiler_without_its_sanitizer_runtime(ci, outcome, tmp_path, monkeypatch):
    compiler = tmp_path / "clang++"
    compiler.write_text("#!/bin/sh\necho 'cannot find libclang_rt.asan.a' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="cannot find libclang_rt") as caught:
        need_working(str(compiler), "-fsanitize=address")
    assert caught.type is outcome.Exception
