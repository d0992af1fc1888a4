"""`tokensampler check`."""

import dataclasses
import itertools
import re
import subprocess
import sys

import pytest

from tests.emulator import cuda_device, emulated_device
from tests.gpu import faults
from tests.support.tiny_models import save_tiny_llama
from tokensampler import __version__, backends
from tokensampler.cli import check, main, timing

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(check, "VOCAB_SIZE", 5000)
    monkeypatch.setattr(timing, "SECONDS_EACH", 0)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "LAYERS", 1)
    monkeypatch.setattr(check, "FORMATS", ["float32"])


def words(capsys):
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.usefixtures("gpu")
def test_every_back_end_passes_and_is_timed(capsys):
    assert main(["check"]) == 0
    printed = words(capsys)
    assert f"tokensampler {__version__}" in printed and " device " in printed
    assert "cpu passed metal passed" in printed and "cpu metal mlx-lm greedy" in printed
    columns = "mlx-lm metal, seeded metal, unseeded cpu, seeded cpu, unseeded"
    assert re.search(rf"tokens a second .* {columns} greedy( [\d,]+\.\d){{5}} T=0.7", printed)
    assert re.search(r"schema, thinking budget( [\d,]+\.\d){5} In the last row", printed)


@pytest.mark.usefixtures("gpu")
def test_the_controlled_loop_ends_its_thought_and_writes_json_with_no_stall(monkeypatch):
    mx, runs = pytest.importorskip("mlx.core"), []
    from tests.emulator.overlap import watched

    def rate(steps):
        with watched(model) as queue:
            tokens = [token for token, _ in itertools.islice(steps, 16)]
        runs.append((tokenizer.decode(tokens), queue.stalls()))
        return 1

    model, tokenizer = timing.random_llama(mx, 5000), timing.made_up_tokenizer(5000)
    monkeypatch.setattr(timing, "_rate", rate)
    monkeypatch.setattr(timing, "LOOP_SETTINGS", ())
    list(timing.loop_rates(mx, model, ["metal"]))
    _, seeded, _ = runs
    assert re.search(r'</think>\s*{"text": "', seeded[0]) and len(tokenizer) == 5000
    assert [stalls for _, stalls in runs] == [[]] * 3


def test_without_llguidance_it_says_what_it_left_out(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert main(["check"]) == 0
    printed = words(capsys)
    assert "llguidance is not installed" in printed and "thinking budget" not in printed


def test_cuda_is_checked_and_timed_where_there_is_one(capsys):
    with cuda_device():
        assert main(["check"]) == 0
    printed = words(capsys)
    assert (
        "CUDA device" in printed and "cuda passed" in printed and " cuda mlx-lm greedy" in printed
    )


@pytest.mark.parametrize("fault", [faults.FUSED_MULTIPLY_ADD, faults.REJECTED])
@pytest.mark.usefixtures("unchecked")
def test_bad_kernels_fail(capsys, fault):
    with emulated_device(rewrite=faults.plant(*fault)):
        assert main(["check"]) == 1
    printed = words(capsys)
    assert "cpu passed metal FAILED" in printed and "metal, seeded" not in printed


def test_a_wrong_cpu_fails(capsys, monkeypatch):
    def one_too_heavy(plan, batch, want, run=backends.CPU.run_batch):
        outcome = run(plan, batch, want)
        return dataclasses.replace(outcome, mass=outcome.mass + 1) if want.mass else outcome

    monkeypatch.setattr(backends, "CPU", backends.HostBackend(one_too_heavy))
    assert main(["check"]) == 1
    assert "cpu: wrong mass" in words(capsys)


def test_numpy_alone_is_enough():
    code = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['mlx', 'mlx_lm', 'torch', 'transformers']))\n"
        "from tokensampler.cli import main; sys.exit(main(['check']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "MLX is not installed" in done.stdout and "All checks passed" in done.stdout


@pytest.mark.usefixtures("gpu")
def test_a_model(capsys, tmp_path):
    assert main(["check", "--model", save_tiny_llama(tmp_path)]) == 0
    printed = words(capsys)
    assert "distance from softmax" in printed and f"mlx-lm's loop ({tmp_path})" in printed


def test_a_model_that_does_not_load(capsys, tmp_path):
    assert main(["check", "--model", str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1
