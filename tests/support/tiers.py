"""Tests that are `slow` by what they run on. Any other slow test carries the marker itself."""

# Other builds of the native core: without AVX2, under a sanitizer, or in qemu.
BUILDS = {"baseline", "sanitized", "races", "no-avx", "neon", "neon-gcc"}
GPUS = {"metal", "cuda"}


def is_slow(item):
    """Emulated kernels take long to compile, so only tests marked `quick` stand for the GPUs."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {value for value in values if isinstance(value, str)}
    if names & BUILDS or item.get_closest_marker("model"):
        return True
    return bool(names & GPUS) and not item.get_closest_marker("quick")
