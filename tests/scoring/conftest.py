from tests.sampler.conftest import framework  # noqa: F401
