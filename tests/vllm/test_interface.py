"""What importing the plug-in says about other versions of vLLM."""

import runpy
import sys
import warnings

import pytest
import vllm
from vllm.v1.worker.gpu.sample import logits_processor

from tokensampler.vllm import interface


def load():
    runpy.run_path(interface.__file__)


def test_only_an_untested_version_warns(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load()
    monkeypatch.setattr(vllm, "__version__", "0.350.0")
    with pytest.warns(UserWarning, match=r"tested with vLLM 0\.35, but this is vLLM 0\.350\.0"):
        load()


@pytest.mark.parametrize(
    ("module", "message"),
    [("vllm", "needs vLLM"), (logits_processor.__name__, "written for the logits processors of")],
)
def test_a_missing_module_is_an_error_with_its_cure(monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"{message}.*pip install"):
        load()


def test_a_changed_class_is_an_error_that_names_the_change(monkeypatch):
    monkeypatch.delitem(logits_processor.LogitsContext.__dataclass_fields__, "pos")
    with pytest.raises(ImportError, match="LogitsContext has no pos"):
        load()
