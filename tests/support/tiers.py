"""Which tests are `slow`. `make test` leaves them to `make test-all`, and keeps every feature."""

import re

# Other builds of the native core: without AVX2, under a sanitizer, or in qemu.
BUILDS = {"baseline", "sanitized", "races", "no-avx", "neon", "neon-gcc"}
GPUS = {"metal", "cuda"}

# Names under tests/. All that start so are slow.
SLOW = (
    "categorical/test_metal.py",
    "categorical/test_transforms.py",
    "conformance/test_edges.py",
    "conformance/test_properties.py",
    "cuda/",
    "gpu/",
    "kit/test_check_sampler.py::test_a_16_bit_index_is_caught",
    "kit/test_check_sampler.py::test_a_float",
    "kit/test_check_sampler.py::test_a_mask_that_stops_at_65536_is_caught",
    "kit/test_check_sampler.py::test_no_false_alarms",
    "metal/",
    "mlx_lm/test_cli.py::test_a_reader_that_leaves",
    "mlx_lm/test_distributed.py",
    "native/test_races.py",
    "peers/test_llama_cpp.py",
    "released/test_release.py::test_a_seed_gives_the_released_tokens[commands.serve",
    "server/test_command.py",
    "server/test_limits.py::test_a_client_that_stops_reading",
    "server/test_load.py",
    "server/test_openapi.py",
    "server/test_recorded.py",
    "test_benchmarks.py",
    "test_examples.py",
    "test_packaging.py",
    "test_types.py",
)
# Emulated kernels take long to compile and to run, so only these stand for the GPUs.
QUICK = re.compile(r"conformance/test_known_answers.*bfloat16|cuda/test_tensors|metal/test_lazy")


def is_slow(item):
    path = item.nodeid.removeprefix("tests/")
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {value for value in values if isinstance(value, str)}
    if names & BUILDS or item.get_closest_marker("model"):
        return True
    return not QUICK.match(path) and (path.startswith(SLOW) or bool(names & GPUS))
