"""`tokensampler serve`'s flags, and its start."""

import argparse
import json
import os
import shutil
import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import mlx_lm.server
import pytest
from openai.types import Model

from tests.mlx_lm.processes import LOOPBACK
from tests.server.clients import error_of, watched
from tests.server.models import A
from tokensampler.cli import main
from tokensampler.cli.serve import add_mlx_lm_flags

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(capsys):
    """Runs the command on a port that is taken, so that it ends."""

    def serve(*flags):
        with socket.create_server((LOOPBACK, 0)) as taken:
            address = ["--host", LOOPBACK, "--port", taken.getsockname()[1]]
            try:
                status = main(["serve", *map(str, [*address, *flags])])
            except SystemExit as stop:
                status = stop.code
        return status, *capsys.readouterr()

    return serve


def assert_one_line(result, *words):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert all(word in err for word in words), err


def with_config(folders, folder, **config):
    shutil.copytree(folders["abc"], folder)
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return str(folder)


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("ResponseGenerator._tokenize", None),
        ("ResponseGenerator._tokenize", lambda self, request: None),
        ("ModelProvider.load", lambda self, path: None),
        ("CompletionRequest", None),
    ],
)
def test_it_refuses_to_start_if_a_name_of_mlx_lm_has_moved(serve, monkeypatch, name, replacement):
    if replacement is None:
        monkeypatch.delattr(f"{mlx_lm.server.__name__}.{name}")
    else:
        monkeypatch.setattr(f"{mlx_lm.server.__name__}.{name}", replacement)
    assert_one_line(serve(), name, "mlx-lm==0.32.2")


def test_the_flags_are_mlx_lm_s_with_its_defaults(monkeypatch):
    ours, theirs = argparse.ArgumentParser(), []
    add_mlx_lm_flags(ours)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(argparse.ArgumentParser, "parse_args", lambda p: sys.exit(theirs.append(p)))
        mlx_lm.server.main()
    assert vars(ours.parse_args([])) | {"allowed_origins": ["*"]} == vars(theirs[0].parse_args([]))

    given = ["--allowed-origins=https://a.test,https://b.test", '--chat-template-args={"a": 1}']
    given += ["--kv-bits=4", "--temp=1", "--top-k=2", "--model=1", "--pipeline"]
    for size in "7", "1.1M", "2 gb", ".5G":
        flags = [*given, "--prompt-cache-bytes", size]
        assert ours.parse_args(flags) == theirs[0].parse_args(flags)


def test_it_ends_with_one_line_if_it_cannot_start(serve, tmp_path):
    threads = set(threading.enumerate())
    for flag in (
        "--unheard-of",
        "--only-model",
        "--api-key=",
        "--max-body-size=x",
        "--max-requests=0",
    ):
        assert_one_line(serve(flag), flag.split("=")[0])
    assert_one_line(serve("--prefill-step-size=0"), "--prefill-step-size")
    assert_one_line(serve("--temp=-1"), "temperature must be")
    assert_one_line(serve("--model", tmp_path), "cannot load the model")
    assert_one_line(serve(), "cannot listen")
    assert_one_line(serve("--port=70000"), "cannot listen")
    assert set(threading.enumerate()) <= threads


def test_a_config_that_cannot_be_followed_is_refused_by_name(serve, folders, tmp_path):
    folder = shutil.copytree(folders["abc"], tmp_path / "beams")
    (folder / "generation_config.json").write_text('{"num_beams": 4}')
    assert_one_line(serve("--model", folder, "--defaults=model"), "--defaults model", "num_beams")


def test_an_end_token_that_is_no_number_is_named(serve, folders, tmp_path):
    folder = with_config(folders, tmp_path / "model")
    Path(folder, "generation_config.json").write_text('{"eos_token_id": ["256"]}')
    assert_one_line(serve("--model", folder), "eos_token_id must hold integer")


def test_the_help_has_mlx_lm_s_flags_and_ours_and_not_the_key(serve, monkeypatch):
    monkeypatch.setenv("TOKENSAMPLER_API_KEY", "open-sesame")
    status, out, _ = serve("--help")
    assert status == 0
    assert all(word in out for word in ("tokensampler serve", "--decode-concurrency", "--api-key"))
    assert "open-sesame" not in out


def test_the_model_s_defaults_and_the_list_without_a_hugging_face_cache(folders, client, tmp_path):
    config = {"do_sample": True, "top_k": 2, "min_p": 1, "max_new_tokens": 8}
    folder = with_config(folders, tmp_path / "model", **config)
    flags = f"--model {folder} --defaults model --min-p 0"
    with (
        mock.patch.dict(os.environ, HF_HUB_CACHE=str(tmp_path / "absent")),
        watched(tmp_path, folders, flags) as own,
    ):
        assert own.text(seed=3) == "baababaa"  # the flag outranks the config's min_p
        assert set(own.text(seed=3, max_tokens=99)) == set("ab")
        assert set(own.text(seed=3, max_tokens=99, top_k=-1)) == set("abc")
        greedy = {"temperature": 0, "max_tokens": 26}
        assert own.text("a" * 30, frequency_penalty=0.0404, **greedy) == "a" * 25 + "b"
        assert own.text([A], presence_penalty=1.5, **greedy).startswith("aba")
        assert own.text(model="@abc", max_tokens=8) == "aaaaaaaa"  # it has no config

        (listed,) = (Model.model_validate(each.to_dict()) for each in own.openai.models.list())
        assert listed.id == os.path.realpath(folder)
        assert own.openai.models.retrieve(listed.id).id == listed.id
        assert error_of(own.send("/v1/models/other").data).code == "model_not_found"
    assert client.text(model=folder, max_tokens=8) == "aaaaaaaa"  # without the flag


def test_models_in_the_hugging_face_cache_are_listed(tmp_path, monkeypatch):
    import huggingface_hub

    from tokensampler.server.model.models import listed_names

    files = ["config.json", "tokenizer_config.json", "model.safetensors.index.json"]
    for name, held in ("whole", files), ("part", files[:1]):
        repository = tmp_path / f"models--some--{name}"
        for path in *(f"snapshots/0/{file}" for file in held), "refs/main":
            (repository / path).parent.mkdir(parents=True, exist_ok=True)
            (repository / path).write_text("0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert listed_names(mock.Mock(only_model=False, model="a/b")) == ["some/whole", "a/b"]
    assert listed_names(mock.Mock(only_model=True, model="a/b")) == ["a/b"]
