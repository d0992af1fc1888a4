"""Faults to plant in the source that a compiler is given."""


def plant(old, new):
    """A `rewrite` for the emulator. Kernels without the text are left as they are."""

    def rewrite(text):
        rewrite.hits += old in text
        return text.replace(old, new, 1)

    rewrite.hits = 0
    return rewrite


SIXTEEN_BIT_INDEX = (
    "return part * TILE_SIZE + step * THREADS + lane;",
    "return ushort(part * TILE_SIZE + step * THREADS + lane);",
)
FUSED_MULTIPLY_ADD = (
    "return product + float_of(coefficient);",
    "return __builtin_fmaf(power, fraction, float_of(coefficient));",
)
REJECTED = ("namespace tokensampler {", "#error the compiler says no\nnamespace tokensampler {")
DROPPED_CARRY = (" + (sum < low ? 1u : 0u)", "")
