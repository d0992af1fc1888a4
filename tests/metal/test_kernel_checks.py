"""The kernels under each check, and a planted fault to show that the check can fail."""

import dataclasses
import re
from pathlib import Path

import pytest

mx = pytest.importorskip("mlx.core")

from tests.emulator import emulated_device  # noqa: E402
from tests.emulator.rules import text_faults, type_faults  # noqa: E402
from tests.metal import faults, workloads  # noqa: E402
from tokensampler.backends.metal import launch, parity  # noqa: E402
from tokensampler.backends.metal.kernel import SOURCES  # noqa: E402

FILES = sorted(SOURCES.iterdir())


@pytest.fixture(scope="module")
def sources():
    """What MLX generates for every variant that the workloads launch."""
    with emulated_device() as device:
        workloads.everything()
        for dtype in "float16", "bfloat16":
            workloads.cuts(dtype)
            workloads.edits(dtype)
    return list(dict.fromkeys(dispatch.source for dispatch in device.dispatches))


def named(sources, name):
    return next(source for source in sources if source.name.split("_")[1] == name)


def test_the_workloads_launch_every_kernel(sources):
    launched = {source.name.split("_")[1] for source in sources}
    assert launched == {path.stem for path in SOURCES.glob("*.metal")}


def test_sizes_make_no_further_variants(sources):
    """The self-check knows variants by dtype alone, so no input may change address space."""
    for source in sources:
        for kind, name, attribute in source.parameters:
            assert attribute != "buffer" or name.endswith("_shape") or "device" in kind


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_text(path):
    assert text_faults(path.read_text()) == []


def test_only_the_prelude_and_the_bodies_speak_metal():
    for path in SOURCES.glob("*.h"):
        code = re.sub("//.*", "", path.read_text())
        words = re.findall(r"\b(?:metal|device|threadgroup|constant|as_type|uint3?|ulong)\b", code)
        assert bool(words) == (path.name == "prelude.h"), (path.name, words)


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


@pytest.mark.parametrize("mode", ["address", "thread"])
def test_sanitizers(mode):
    with emulated_device(mode):
        workloads.everything()
        if mode == "address":
            workloads.cuts("bfloat16")


@pytest.mark.parametrize(
    ("mode", "old", "new", "complaint"),
    [
        ("thread", "sync_group();\n  sweep(", "sweep(", "data race"),
        ("plain", "sync_group();\n  sweep(", "if (lane) sync_group();\n  sweep(", "divergent"),
        ("address", "id >= scores.size", "id > scores.size", "heap-buffer-overflow"),
        ("address", "u64(high) << 32", "high << (low & 0 | 32)", "shift exponent 32"),
        ("plain", "metal::clz(value)", "metal::simd_sum(u64(value))", "simd_sum"),
        ("plain", "ts::u64 scratch[", "ts::u64 scratch[4096 + ", "32 KB"),
    ],
)
def test_the_emulator_can_fail(mode, old, new, complaint):
    with (
        emulated_device(mode, rewrite=faults.plant(old, new)),
        pytest.raises(RuntimeError, match=complaint),
    ):
        workloads.cuts()


@pytest.mark.parametrize(
    ("fault", "wrong"), [(faults.SIXTEEN_BIT_INDEX, "token"), (faults.FUSED_MULTIPLY_ADD, "mass")]
)
def test_parity_can_fail(fault, wrong):
    with emulated_device(rewrite=faults.plant(*fault)):
        assert wrong in parity.compare("draws", "float32")


@pytest.mark.parametrize("seed", range(1, 9))
def test_any_schedule_gives_the_same(seed):
    with emulated_device(seed=seed):
        workloads.cuts()
        workloads.edits()


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("part", parity.CASES)
def test_another_tile_size_gives_the_same(monkeypatch, part):
    """With 256 scores a tile, these rows also have more tiles than a group has lanes."""
    monkeypatch.setattr(launch, "TILE_BITS", 8)
    assert parity.compare(part, "float32") is None
