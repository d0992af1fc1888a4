"""The kit on a model's own scores."""

import pytest

from benchmarks.real_rows import XLMR
from tests.hf.models import tiny_model
from tests.support.tiny_models import save_tiny_llama, tiny_tokenizer
from tokensampler.testing import models
from tokensampler.testing.models import check_model


@pytest.fixture
def folder(tmp_path):
    tiny_model().float().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


def uninstall(monkeypatch, *names):
    monkeypatch.setattr(models, "find_spec", lambda name: name not in names)


def test_a_causal_model_through_transformers(folder):
    report = check_model(folder)
    assert report.passed and report.title.endswith("257 ids, torch arrays"), report


def test_a_causal_model_through_mlx_lm(tmp_path, monkeypatch):
    pytest.importorskip("mlx_lm")
    uninstall(monkeypatch, "torch")
    report = check_model(save_tiny_llama(tmp_path))
    assert report.passed and report.title.endswith("257 ids, mlx arrays"), report


@pytest.mark.model
def test_a_masked_model_with_250002_ids():
    pytest.importorskip("torch")
    report = check_model(XLMR)
    assert all(check.passed for check in report.checks), report


def test_it_can_fail(folder, monkeypatch):
    sampler = models.Sampler
    monkeypatch.setattr(models, "Sampler", lambda **options: sampler(top_p=0.98, **options))
    failures = {check.name for check in check_model(folder).failures}
    assert {"distance from softmax", "the tail's frequency"} <= failures


def test_what_cannot_be_run_is_named(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    with pytest.raises((OSError, ValueError), match=r"config\.json"):
        check_model(str(tmp_path))
    (tmp_path / "config.json").write_text('{"is_encoder_decoder": true}')
    with pytest.raises(ValueError, match="is an encoder-decoder"):
        check_model(str(tmp_path))
    uninstall(monkeypatch, "torch", "mlx_lm")
    with pytest.raises(ImportError, match=r"tokensampler\[hf\]"):
        check_model(str(tmp_path))
