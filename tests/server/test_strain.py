"""No request holds up another, and work ends with its request. Heavy work here has no end."""

import contextlib
import functools
import importlib
import json
import logging
import os
import signal
import socket
import sys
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
from tests.server.watched_server import HELD
from tests.support.tiny_models import tiny_mlx_lm
from tokensampler.grammar import vocabulary
from tokensampler.server.errors import ApiError
from tokensampler.server.model import models, templates
from tokensampler.server.model.constraints import constraint_for
from tokensampler.server.schema.bodies import Body, ChatBody
from tokensampler.server.schema.parsing import parse_json
from tokensampler.server.side import SideTask, Turns, have_ended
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
def test_a_request_is_prepared_beside_the_others_and_only_while_its_client_stays(client, fields):
    hold, holding = (client.server.log.with_name(name) for name in ("hold", "holding"))
    hold.touch()
    try:
        with client.begin({"prompt": "x", **fields}):
            wait_until(holding.exists)
            assert is_served(client)
            assert holding.exists()
        wait_until(lambda: not holding.exists())
    finally:
        hold.unlink()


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
    (tmp_path / "model.safetensors").touch()
    with client.begin({**ENDLESS, "stream": True}) as running:
        running.recv(1)
        for field in "model", "draft_model":
            assert "unheard_of" in client.refusal({field: str(tmp_path)}, 404).message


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


def stopped_inside(call, inside, may_leave):
    """Stop a side task while `call` blocks. The task has no end of its own."""

    def work():
        call()
        while True:
            time.sleep(0.01)

    outcomes = []
    task = SideTask(work, outcomes.append)
    assert inside.wait(60)
    task.stop()
    may_leave.set()
    assert have_ended(60)
    assert outcomes == []


def test_a_task_that_is_stopped_as_it_logs_leaves_the_log_open():
    inside, may_leave, lock = threading.Event(), threading.Event(), threading.Lock()

    class Handler(logging.Handler):
        def acquire(self):  # as if the thread lost the GIL just as it got the lock
            lock.acquire()
            inside.set()
            may_leave.wait()

        def release(self):
            lock.release()

        def handle(self, record):
            self.acquire()
            self.release()

    logger = logging.Logger("own")
    logger.addHandler(handler := Handler())
    try:
        stopped_inside(functools.partial(logger.warning, "x"), inside, may_leave)
        assert not lock.locked()
    finally:
        handler.acquire = handler.release = lambda: None  # logging calls them at exit


def test_a_task_that_is_stopped_as_it_imports_leaves_a_whole_module(tmp_path, monkeypatch):
    events = threading.Event(), threading.Event()
    monkeypatch.setitem(sys.modules, "slow_events", events)
    code = "import slow_events\nslow_events[0].set()\nslow_events[1].wait()\nWHOLE = True\n"
    (tmp_path / "slow_module.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    stopped_inside(functools.partial(importlib.import_module, "slow_module"), *events)
    assert sys.modules.pop("slow_module").WHOLE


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
