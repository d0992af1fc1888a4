"""The second release's signatures."""

from tests.released import surface
from tests.released.second.vllm_outline import plug_in

MODULES = (*surface.MODULES, "tokensampler.grammar", "tokensampler.typing", "tokensampler.vllm")
# Users get these from a method, and never call the class.
MADE_BY_METHODS = ("tokensampler.Generation", "tokensampler.grammar.Grammar")


def public_names():
    with plug_in():
        return surface.public_names(MODULES)


def describe(name):
    module = name.rpartition(".")[0]
    if module == "tokensampler.typing" or name == "tokensampler.Hook":  # these have only to exist
        return {"has": [name] if name in surface.public_names([module]) else []}
    with plug_in():
        described = surface.describe(name)
    if name in MADE_BY_METHODS:
        del described["calls"]["()"]
    return described
