"""No request holds up another, and work ends with its request. Heavy work here has no end."""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import threading
import time
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import psutil
import pytest

from tests.mlx_lm.processes import LOOPBACK, python
from tests.server.clients import COMPLETIONS, ENDLESS, error_of, response_on, wait_until, watched
from tests.server.recording import HELLO, TEXT, picture
from tests.server.test_loops import load
from tests.server.watched_server import HELD
from tests.support.tiny_models import tiny_mlx_lm
from tokensampler.grammar import vocabulary
from tokensampler.server.errors import ApiError
from tokensampler.server.http import exchange
from tokensampler.server.jobs import Delta, Job, Logprob, Usage
from tokensampler.server.model import models, templates, tokenizing
from tokensampler.server.model.constraints import constraint_for
from tokensampler.server.schema import answers
from tokensampler.server.schema.bodies import Body, ChatBody
from tokensampler.server.schema.parsing import parse_json
from tokensampler.server.side import SideTask, Turns, end_if_stopped, have_ended
from tokensampler.server.worker import LimitError, in_process

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


def with_template(template, **variables):
    return {"messages": HELLO, "chat_template_kwargs": {"chat_template": template, **variables}}


def processes():
    """The parent of each process that has not ended."""
    found = (process.info for process in psutil.process_iter(["pid", "ppid", "status"]))
    return {x["pid"]: x["ppid"] for x in found if x["status"] != psutil.STATUS_ZOMBIE}


def workers(parent):
    return [pid for pid, up in processes().items() if up == parent.pid]


def is_served(client):
    return client.complete(max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


@pytest.fixture
def silent():
    """A listener that answers nobody, and its URL."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        listener.settimeout(60)
        yield listener, f"http://{LOOPBACK}:{listener.getsockname()[1]}"


def read_to_the_end(connection):
    with connection:
        connection.settimeout(20)  # less than the limit on images, which would close it too
        while connection.recv(1 << 16):
            pass


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": HELD},
        {"messages": [{"role": "user", "content": HELD}]},
        {"logit_bias": {HELD: 1}},
        {"bad_words": [HELD]},
        {"dry_multiplier": 1, "dry_sequence_breakers": [HELD]},
        {"stop": HELD},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_a_request_is_prepared_beside_the_others(client, fields):
    hold, holding = (client.server.log.with_name(name) for name in ("hold", "holding"))
    hold.touch()
    try:
        with client.begin({"prompt": "x", **fields}):
            wait_until(holding.exists)
            assert is_served(client)
            assert holding.exists()
    finally:
        hold.unlink()
    wait_until(lambda: not holding.exists())


def test_a_stopped_task_ends_at_its_next_text(lm):
    tokenizing.install()
    is_stopped, encoded = threading.Event(), []

    def work():
        is_stopped.wait()
        encoded.append(lm[1].encode("a"))

    SideTask(work, encoded.append).stop()
    is_stopped.set()
    assert have_ended(60)
    assert encoded == []


@pytest.mark.slow
def test_a_long_text_is_tokenized_in_a_process(lm, monkeypatch):
    def ids():
        chat = functools.partial(lm[1].apply_chat_template, HELLO)
        return lm[1].encode("Åland<end>"), chat(), chat(truncation=True, max_length=3)

    tokenizing.install()
    monkeypatch.setattr(tokenizing, "LONG_TEXT", 5)
    wanted, results = ids(), []
    assert "attention_mask" in lm[1].encode.__self__("outside the server")
    monkeypatch.setattr(tokenizing, "_encode_here", None)
    SideTask(ids, results.append).join()
    assert results == [wanted]


@pytest.mark.slow
def test_the_tokenizing_of_a_long_prompt_ends_with_its_request(client):
    server = client.server.process

    def tokenizers():
        with contextlib.suppress(psutil.Error):  # the worker that parses the body ends meanwhile
            return [w for w in workers(server) if psutil.Process(w).memory_info().rss > 1 << 28]

    with client.begin({"prompt": "long " * 1_000_000}):
        wait_until(tokenizers, 300)
        os.kill(tokenizers()[0], signal.SIGSTOP)
        assert is_served(client)
    wait_until(lambda: not workers(server))


def test_log_probabilities_are_not_encoded_on_the_thread_that_speaks_http(monkeypatch):
    job = Job(0, None, ChatBody.read({"messages": HELLO, "logprobs": True}), seed=0)
    events = asyncio.Queue()
    events.put_nowait(Delta(0, "a", "", [], [Logprob(97, b"a", 0.0, [])], "length"))
    events.put_nowait(Usage(1, 0, 1, 0))
    monkeypatch.setattr(answers, "_entry", lambda entry: threading.get_ident())
    answer = json.loads(asyncio.run(exchange._whole(answers.Answer(job, ""), events)))
    (thread,) = answer["choices"][0]["logprobs"]["content"]
    assert thread != threading.get_ident()


@pytest.mark.parametrize("fields", [{"n": 32}, {"prompt": [str(n) * 40 for n in range(64)]}])
def test_the_choices_of_one_request_leave_room_for_another(client, fields):
    before = len(client.calls())
    with client.begin(ENDLESS | fields):
        wait_until(lambda: len(client.calls()) > before + 30)
        assert max(rows for rows, _ in client.calls()[before:]) == 24
        assert is_served(client)


def test_a_stream_gets_many_tokens_for_each_part_of_a_long_prompt(client):
    with client.begin({**ENDLESS, "stream": True}) as running:
        running.recv(1)
        before = len(client.calls())
        client.complete("long " * 900, max_tokens=1)
        lengths = [length for _, length in client.calls()[before:]]
    first, second = (at for at, length in enumerate(lengths) if length == 2048)
    assert lengths[first + 1 : second] == [1] * 17


def test_choices_that_wait_for_room_get_the_same_texts(client):
    fields = {"seed": 5, "temperature": 1, "max_tokens": 4, "n": 30}
    together = client.complete([TEXT, "other"], **fields).choices
    in_turn = client.complete([TEXT, "other"], draft_model="@drafter", **fields).choices
    assert [choice.text for choice in together] == [choice.text for choice in in_turn]
    assert len({choice.text for choice in together}) > 30


def test_a_model_that_does_not_exist_is_refused_while_a_stream_goes_on(client, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with client.begin({**ENDLESS, "stream": True}) as running:
        running.recv(1)
        for fields in {"model": "gpt-4o"}, {"model": str(tmp_path)}, {"draft_model": "gpt-4o"}:
            assert client.refusal(fields, 404).code == "model_not_found"
        assert client.refusal({"adapters": str(tmp_path)}).param == "adapters"


def test_a_model_of_an_unknown_type_is_refused_while_a_stream_goes_on(client, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    shutil.copy(f"{client.folders['abc']}/model.safetensors", tmp_path)
    with client.begin({**ENDLESS, "stream": True}) as running:
        running.recv(1)
        for field in "model", "draft_model":
            assert "unheard_of" in client.refusal({field: str(tmp_path)}, 404).message


@pytest.mark.parametrize(
    ("field", "name"), [("model", "abc"), ("draft_model", "drafter"), ("adapters", "adapter")]
)
def test_weights_that_are_cut_short_are_refused_while_a_stream_goes_on(
    client, tmp_path, field, name
):
    (file,) = shutil.copytree(client.folders[name], tmp_path / "cut").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with client.begin({**ENDLESS, "stream": True}) as running:
        running.recv(1)
        error = client.refusal({field: str(file.parent)}, 400 if field == "adapters" else 404)
    assert f"{file.name} is damaged" in error.message


def test_a_cached_model_is_loaded_without_asking_the_hub(folders, monkeypatch):
    def cache(name, local_files_only=False, **options):
        assert local_files_only
        return folders[name.removeprefix("cached/")]

    monkeypatch.setattr("mlx_lm.utils.snapshot_download", cache)
    model = load("cached/random", "cached/drafter")
    assert model.key == ("cached/random", None, "cached/drafter")
    assert model.provider.draft_model is not None


def test_an_offline_server_starts_no_download(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(models, "in_process", lambda work: pytest.fail("a process was started"))
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        models.locate(models.ModelKey("gpt-4o", None, None))


def test_a_download_stops_with_its_request(silent, monkeypatch, tmp_path):
    listener, url = silent
    variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    for name, value in (variables | {"no_proxy": LOOPBACK}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    outcomes, key = [], models.ModelKey("nobody/nothing", None, None)
    task = SideTask(functools.partial(models.locate, key), outcomes.append)
    connection, _ = listener.accept()
    task.stop()
    read_to_the_end(connection)
    assert have_ended(60)
    assert outcomes == []


def test_a_template_that_never_ends_holds_up_nobody_and_ends_with_its_request(client):
    server = client.server.process
    with client.begin(with_template(LOOPS.replace("BODY", ""))):
        wait_until(lambda: workers(server))
        assert is_served(client)
    wait_until(lambda: not workers(server), 5)  # less than its limit


@pytest.mark.slow
def test_a_template_that_never_ends_fails_alone(client):
    assert (
        "more than 10 seconds" in client.refusal(with_template(LOOPS.replace("BODY", ""))).message
    )
    assert is_served(client)


def test_a_template_that_writes_without_end_fails_alone(client):
    error = client.refusal(with_template(LOOPS.replace("BODY", "{{ text ~ b }}"), text="x" * 9999))
    assert "bytes of memory" in error.message


@pytest.mark.parametrize("role", ["user", "developer"])
def test_a_template_that_has_passed_its_limit_is_not_run_again(lm, monkeypatch, role):
    runs = []

    def endless(work, **limits):
        runs.append(work)
        raise LimitError("too long")

    monkeypatch.setattr(templates, "in_process", endless)
    flags = types.SimpleNamespace(chat_template_args={})
    provider = types.SimpleNamespace(tokenizer=lm[1], processor=None, cli_args=flags)
    fields = {"messages": [{"role": role, "content": "x"}], "reasoning_effort": "low"}
    with pytest.raises(LimitError):
        templates.chat_prompt(ChatBody.read(with_template(LOOPS) | fields), provider)
    assert len(runs) == 1


def test_a_request_s_template_gets_its_variables_and_reports_its_errors(client):
    fields = with_template("{{ messages[0].role }}{{ word }}{{ add_generation_prompt }}", word="!")
    settings = {"max_tokens": 8, "seed": 1, "temperature": 1}
    answer, same = client.chat(**fields, **settings), client.complete("user!True", **settings)
    assert answer.usage.prompt_tokens == same.usage.prompt_tokens
    assert answer.choices[0].message.content.strip() == same.choices[0].text.strip()
    assert "no way" in client.refusal(with_template("{{ raise_exception('no way') }}")).message


def test_a_request_s_truncation_is_its_own(client):
    def length(**options):
        return client.chat(max_tokens=1, chat_template_kwargs=options).usage.prompt_tokens

    assert length(truncation=True, max_length=3) == 3 < length()
    padded = {"messages": HELLO, "chat_template_kwargs": {"padding": True, "max_length": 10**12}}
    assert client.refusal(padded).param == "chat_template_kwargs"


def test_a_turn_passes_on_when_its_task_is_stopped():
    turns, inside, tasks = Turns(2), [], []

    def work(number):
        with turns.taken():
            inside.append(number)
            while True:
                time.sleep(0.01)
                end_if_stopped()

    for number in range(3):
        tasks.append(SideTask(functools.partial(work, number), inside.append))
        wait_until(lambda: len(inside) >= min(len(tasks), 2))
    time.sleep(0.1)
    assert inside == [0, 1]
    tasks[0].stop()
    wait_until(lambda: inside == [0, 1, 2])
    for task in tasks:
        task.stop()
    assert have_ended(60)


def test_requests_that_come_together_build_the_grammars_tables_once(monkeypatch):
    tokenizer, built, shared = tiny_mlx_lm()[1], [], vocabulary.shared_vocabulary

    def slowly(*arguments):
        built.append(arguments)
        time.sleep(0.1)
        return shared(*arguments)

    monkeypatch.setattr(vocabulary, "shared_vocabulary", slowly)
    bodies = [Body.read({"guided_choice": [text]}) for text in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda body: constraint_for(body, tokenizer), bodies))
    assert len(built) == 1


def test_a_panic_of_native_code_fails_its_task():
    class Panic(BaseException):
        pass

    def work():
        raise Panic("out of range")

    outcomes = []
    task = SideTask(work, outcomes.append)
    assert have_ended(60)
    task.stop()
    assert [repr(each) for each in outcomes] == ["RuntimeError('Panic: out of range')"]


def test_a_worker_is_ended_at_its_limit_of_time():
    with pytest.raises(ValueError, match="more than 1 seconds"):
        in_process(functools.partial(time.sleep, 3600), seconds=1)


def test_a_worker_dies_with_its_server(tmp_path):
    code = f"import signal, {in_process.__module__} as worker; worker.in_process(signal.pause)"
    with python(["-c", code], tmp_path / "log") as parent:
        wait_until(lambda: workers(parent))
        (worker,) = workers(parent)
        parent.kill()
        wait_until(lambda: worker not in processes())


def test_a_large_body_is_read_in_a_worker(client):
    server = client.server.process
    with client.begin({"prompt": "x", "ignored": [[]] * 300_000}) as connection:
        wait_until(lambda: workers(server))
        (worker,) = workers(server)
        os.kill(worker, signal.SIGSTOP)
        assert is_served(client)
        connection.close()
        wait_until(lambda: not workers(server))
    assert client.refusal({"ignored": "x" * 2**20, "top_p": 7}).param == "top_p"


@pytest.mark.parametrize("item", [[], {}, [0], {"a": [0]}])
def test_an_ignored_field_is_not_built(item):
    data = json.dumps({"prompt": "x", "ignored": [item] * 30_000}, separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        assert parse_json(data, {"prompt"}) == {"prompt": "x"}
        assert tracemalloc.get_traced_memory()[1] < 5 * len(data)
    finally:
        tracemalloc.stop()


def test_json_is_read_as_by_python():
    text = ' {"a": [1, -2.5e3, {"b": [[], {}]}, "\\"]\\u00e9"], "c" : null,"a": [true]}\r\n'
    for variant in (text[:at] + new + text[at + 1 :] for at in range(len(text)) for new in ",] 1"):
        try:
            wanted = json.loads(variant)
        except ValueError:
            with pytest.raises(ApiError, match="JSON"):
                parse_json(variant.encode(), ())
        else:
            assert parse_json(variant.encode(), ()) == wanted


def test_no_image_is_fetched_for_a_model_that_is_not_loaded_and_takes_none(client, silent):
    listener, url = silent
    client.text(max_tokens=1)
    assert "only text" in client.refusal({"model": "@abc", "messages": picture(url)}).message
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.slow
def test_images_count_as_requests_and_stop_with_their_client_or_server(folders, silent, tmp_path):
    listener, url = silent
    flags = "--model @seeing --trust-remote-code --max-requests 2"
    with watched(tmp_path, folders, flags) as client, contextlib.ExitStack() as stack:
        asking, fetching = [], []
        for _ in range(2):
            asking.append(stack.enter_context(client.begin({"messages": picture(url)})))
            fetching.append(stack.enter_context(listener.accept()[0]))
        assert client.refusal({}, 503).code == "too_many_requests"

        asking[0].close()
        read_to_the_end(fetching[0])
        assert is_served(client)

        client.server.process.send_signal(signal.SIGTERM)
        response = response_on(asking[1])
        assert (response.status, error_of(response.data).code) == (503, "shutting_down")
        read_to_the_end(fetching[1])
        assert client.server.process.wait(20) == 0


@pytest.mark.parametrize("biases", [[[97, 1e300], [97, 1e300]], {"a": -1e300, "aa": -1e300}])
def test_biases_whose_sum_is_too_large_are_the_request_s_fault(client, biases):
    response = client.send(COMPLETIONS, {"prompt": "x", "logit_bias": biases})
    assert (response.status, error_of(response.data).param) == (400, "logit_bias")
