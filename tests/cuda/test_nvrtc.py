"""NVIDIA's own compiler builds every variant. That needs no GPU."""

import re

import pytest

from tests.support.tools import missing
from tokensampler.backends.cuda import compiler, launcher
from tokensampler.backends.gpu import kernel, sequence
from tokensampler.backends.gpu.kernel import FORMATS, Kernel, Variant

pytestmark = pytest.mark.slow

KERNELS = [x for x in vars(kernel).values() if isinstance(x, Kernel)]
VARIANTS = {
    variant.name: variant
    for which in KERNELS
    for format in FORMATS
    for variant in [Variant(which, sequence.constants(format) if "scores" in which.inputs else ())]
}
SOURCES = {name: compiler.source(x) for name, x in VARIANTS.items()} | {"deliver": launcher.DELIVER}
FUSED = re.compile(rb"\b(?:fma|mad)\.[\w.]*f(?:32|64)")
# PTX lets the assembler fuse an add or a multiply that does not name its rounding.
FUSABLE = re.compile(rb"\b(?:add|sub|mul)(?:\.ftz)?\.f(?:32|64)")


@pytest.fixture(autouse=True)
def nvrtc():
    try:
        compiler.nvrtc().nvrtcVersion()
    except (ImportError, RuntimeError):
        missing("cuda-bindings and nvidia-cuda-nvrtc")


def test_these_are_all_the_sampling_kernels():
    assert {x.name for x in KERNELS} == {x.stem for x in kernel.SOURCES.glob("*.inc")} - {"search"}


@pytest.mark.parametrize(
    "capability", [(7, 5), (9, 0), (12, 0)], ids=lambda x: "sm_{}{}".format(*x)
)
@pytest.mark.parametrize("name", SOURCES)
def test_a_variant_compiles_and_fuses_nothing(name, capability):
    if capability == (12, 0) and compiler.nvrtc().nvrtcVersion()[1:] < (12, 8):
        pytest.skip("NVRTC knows sm_120 from CUDA 12.8 on")
    built = compiler.build(SOURCES[name], compiler.options_for(capability))
    assert built.cubin.startswith(b"\x7fELF") and name.encode() in built.cubin
    assert f".entry {name}(".encode() in built.ptx
    assert not FUSED.search(built.ptx) and not FUSABLE.search(built.ptx)


def test_with_fusing_on_the_check_fails():
    options = [x for x in compiler.options_for((9, 0)) if x != "--fmad=false"]
    ptx = compiler.build(SOURCES["tokensampler_weigh_0_12"], options).ptx
    assert FUSED.search(ptx) and FUSABLE.search(ptx)


def test_an_error_has_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"NVRTC_ERROR_COMPILATION.*nonsense"):
        compiler.build("nonsense x;", compiler.options_for((9, 0)))
