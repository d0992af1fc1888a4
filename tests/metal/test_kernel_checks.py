"""What Apple's compiler demands of the kernels, and a planted fault for each check."""

import dataclasses
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

mx = pytest.importorskip("mlx.core")

from tests.categorical.test_metal import search_workload  # noqa: E402
from tests.emulator import emulated_device  # noqa: E402
from tests.emulator.rules import text_faults, type_faults  # noqa: E402
from tests.gpu import workloads  # noqa: E402
from tokensampler.backends.gpu.kernel import SOURCES  # noqa: E402
from tokensampler.backends.metal.launcher import PRELUDE  # noqa: E402

FILES = [PRELUDE, *sorted(SOURCES.iterdir())]


@pytest.fixture(scope="module")
def sources():
    """What MLX generates for every variant that the workloads launch."""
    with emulated_device() as device:
        workloads.everything("metal")
        search_workload()
        for dtype in "float16", "bfloat16":
            workloads.cuts("metal", dtype)
            workloads.edits("metal", dtype)
    return list(dict.fromkeys(dispatch.source for dispatch in device.dispatches))


def named(sources, name):
    return next(source for source in sources if source.name.split("_")[1] == name)


def test_the_workloads_launch_every_kernel(sources):
    launched = {source.name.split("_")[1] for source in sources}
    assert launched == {path.stem for path in SOURCES.glob("*.inc")}


def test_sizes_make_no_further_variants(sources):
    """The self-check knows variants by dtype alone, so no input may change address space."""
    for source in sources:
        for kind, name, attribute in source.parameters:
            assert attribute != "buffer" or name.endswith("_shape") or "device" in kind


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_text(path):
    assert text_faults(path.read_text()) == []


def test_only_the_prelude_speaks_metal():
    for path in FILES:
        code = re.sub("//.*", "", path.read_text())
        words = re.findall(r"\b(?:metal|device|threadgroup|constant|as_type|uint3?|ulong)\b", code)
        assert bool(words) == (path.name == "prelude.h"), (path.name, words)


def test_a_kernel_gets_only_the_code_that_it_needs(sources):
    """MLX copies the text for a call, and hashes it at each dispatch."""
    assert not any("//" in source.header + source.body for source in sources)
    assert len(named(sources, "survey").text) < 15_000
    assert "random_word" not in named(sources, "survey").text
    assert "sweep" not in named(sources, "draw").text


def test_no_name_is_one_of_mlxs_macros():
    headers = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
    preamble = ("utils", "bf16", "bf16_math", "complex", "defines", "logging")
    text = "".join((headers / f"{name}.h").read_text() for name in preamble)
    macros = set(re.findall(r"#define (\w+)", text))
    assert macros
    assert not macros & {word for path in FILES for word in re.findall(r"\w+", path.read_text())}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("const auto twice = [&](u32 x) { return 2 * x; };", "lambda"),
        ("if (done) goto end;", "goto"),
        ("struct Wide : Row {};", "derived"),
        ("struct Row { u32 size() const; };", "member function"),
        ("double sum = 0;", "type that Metal lacks"),
        ("const u64 top = 1ULL << 40;", "type that Metal lacks"),
        ("const float x = y * 0.5;", "double literal"),
        ("return std::max(a, b);", "standard library"),
        ("static u32 calls = 0;", "leaves out"),
        ("const u32 half = size / 2;", "reserves"),
        ("TS_FUNCTION u32 first(const u32* words);", "address space"),
    ],
)
def test_the_text_check_can_fail(text, fault):
    assert fault in " ".join(text_faults(text))


def test_types(sources):
    assert [found for found in map(type_faults, sources) if found] == []


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("const float product =", "const double product =", "double"),
        ("TS_SHARED u64* scratch;", "TS_DEVICE u64* scratch;", "__global"),
        ("TS_SHARED u64* scratch;", "u64* scratch;", "no address space"),
        ("TS_CONSTANT u32 MASKED_KEY", "u32 MASKED_KEY", "address space"),
        ("const u32 sign =", "const u32 half = 0, sign =", "error"),
    ],
)
def test_the_type_check_can_fail(sources, old, new, complaint):
    source = named(sources, "draw")
    assert old in source.text
    assert complaint in type_faults(dataclasses.replace(source, text=source.text.replace(old, new)))
