import io
import subprocess
import sys

import mlx.core as mx
import pytest

import tokensampler as ts
from tests.mlx_lm.loops import expected, text_of
from tests.mlx_lm.processes import ROOT
from tests.support.tiny_models import save_tiny_llama, tiny_llama
from tokensampler.cli import main
from tokensampler.terminal import escape_controls

CHAT = b"user: hello\nassistant:"


@pytest.fixture
def run(capsys):
    def run(*argv):
        try:
            status = main([str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def assert_one_line(result, *words):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert all(word in err for word in words), err


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 2, "top_k": 4}, {"top_p": 0.5}, {"min_p": 0.3}],
)
def test_generate_writes_the_sampler_s_text(run, lm, model_folder, settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    sampler = ts.Sampler(**{"temperature": 0.7, **settings}, seed=3)
    text = escape_controls(text_of(lm[1], expected(lm[0], sampler, CHAT, 30)))
    result = run(
        "generate", "hello", "--model", model_folder, "--seed=3", "--max-tokens=30", *flags
    )
    assert result[:2] == (0, text + "\n")


def test_temp_is_taken_as_in_mlx_lm(run, model_folder):
    command = ["generate", "hello", "--model", model_folder, "--seed=1", "--max-tokens=9"]
    assert (
        run(*command, "--temp=3")[:2] == run(*command, "--temperature=3")[:2] != run(*command)[:2]
    )


def test_explain_shows_each_token_of_the_same_text(run, lm, model_folder):
    command = ["generate", "hello", "--model", model_folder, "--max-tokens=4", "--top-k=9"]
    status, out, _ = run(*command, "--seed=1", "--explain")
    picks = [int(line.split()[1]) for line in out.split("\n") if line.startswith("picked")]
    assert picks == expected(lm[0], ts.Sampler(temperature=0.7, top_k=9, seed=1), CHAT, 4)
    assert (status, out.count("TopK(9)")) == (0, 4)
    assert out.endswith(run(*command, "--seed=1")[1])


@pytest.mark.parametrize("flags", [[], ["--explain"]])
def test_a_model_cannot_write_control_sequences(run, tmp_path, flags):
    model = tiny_llama()
    row = model.lm_head.weight[0] * 100
    model.lm_head.weight = mx.zeros_like(model.lm_head.weight)
    model.lm_head.weight[0x1B], model.lm_head.weight[0x07] = row, -row
    folder = save_tiny_llama(tmp_path, model)
    _, out, _ = run("generate", "hello", "--model", folder, "--max-tokens=9", "--seed=1", *flags)
    assert "\\x1b" in out or "\\x07" in out
    assert not {"\x1b", "\x07"} & set(out)


def test_a_terminal_without_unicode(model_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["generate", "hello", "--model", model_folder, "--seed=1"]) == 0
    sys.stdout.flush()
    assert b"\\ufffd" in sys.stdout.buffer.getvalue()


def test_a_model_without_a_chat_template_continues_the_text(run, lm, tmp_path):
    folder = save_tiny_llama(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    text = text_of(lm[1], expected(lm[0], ts.Sampler(temperature=0), b"hello", 9))
    _, out, _ = run("generate", "hello", "--model", folder, "--temperature=0", "--max-tokens=9")
    assert out == escape_controls(text) + "\n"
    assert_one_line(run("generate", "", "--model", folder), "prompt is empty")


def test_a_broken_chat_template_is_one_line(run, tmp_path):
    folder = save_tiny_llama(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for")
    assert_one_line(run("generate", "hello", "--model", folder), "TemplateSyntaxError")


@pytest.mark.parametrize(
    "flag",
    [
        "--temperature=-1",
        "--temperature=nan",
        "--top-k=0.5",
        "--top-p=0",
        "--min-p=2",
        "--seed=-1",
        "--max-tokens=0",
        "--unheard-of",
        "--max=5",
    ],
)
def test_a_bad_flag_is_named_before_the_model_is_loaded(run, tmp_path, flag):
    assert_one_line(run("generate", "hello", "--model", tmp_path, flag), flag.split("=")[0])


def test_other_mistakes(run, tmp_path):
    assert_one_line(run(), "command")
    assert_one_line(run("dance"), "generate")
    assert_one_line(run("generate"), "prompt")
    assert_one_line(run("generate", "caf\udce9", "--model", tmp_path), "prompt", "locale")
    assert_one_line(run("generate", "hello", "--model", tmp_path), "cannot load", "config.json")
    assert_one_line(run("generate", "hello", "--model", tmp_path / "no" / "\x1b"), "\\x1b")
    assert run("--version")[:2] == (0, f"tokensampler {ts.__version__}\n")


@pytest.mark.parametrize("argv", [["generate", "hello"], ["serve"]])
def test_a_path_that_is_no_folder_is_named_as_such(run, model_folder, argv):
    for path in f"{model_folder}/nowhere", f"{model_folder}/config.json":
        assert_one_line(run(*argv, "--model", path), "must be a name or a folder")


def test_a_folder_may_start_with_a_tilde(run, model_folder, monkeypatch):
    monkeypatch.setenv("HOME", str(model_folder))
    assert run("generate", "hello", "--model=~", "--max-tokens=1")[0] == 0


@pytest.mark.parametrize("argv", [["generate", "hello"], ["serve"]])
def test_a_missing_extra_is_named(run, monkeypatch, argv):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert_one_line(run(*argv), "pip install 'tokensampler[mlx]'")


@pytest.mark.slow
def test_a_reader_that_leaves_causes_no_traceback(model_folder):
    command = [sys.executable, "-m", "tokensampler", "generate", "hello", "--model", model_folder]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 141
