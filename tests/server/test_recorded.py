"""The server gives the answers that version 0.1.0 gave. Some tests borrow its servers."""

import json
import signal

import pytest

from tests.server import recording
from tests.server.clients import ENDLESS, Client, error_of, response_on, wait_until, watched
from tests.server.recording import RECORDED, SERVERS, TEXT

pytestmark = pytest.mark.slow


def assert_as_recorded(client, name):
    bodies = [body for body in recording.requests(name) for _ in range(2)]
    recorded = json.loads(RECORDED.read_text(encoding="utf-8"))[name]
    answers = recording.answers(client.server, name, client.folders)
    for body, now, then in zip(bodies, answers, recorded, strict=True):
        if "ca" in body.get("stop", ()):
            then["text"] = "cccc"  # of "ccccca", it lost all that might have begun a stop string
        logprobs = [pytest.approx(entry, abs=0.011) for entry in then.pop("logprobs", ())]
        assert now.pop("logprobs", []) == logprobs, body
        assert now == then, body


def assert_choices_differ_and_repeat(client):
    fields = {"seed": 2, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    first, again = (client.complete(TEXT, n=3, **fields) for _ in range(2))
    texts = [choice.text for choice in first.choices]
    assert len(set(texts)) == 3
    assert texts == [choice.text for choice in again.choices]
    assert texts[0] == client.text(TEXT, **fields)


def test_the_default_flags(client):
    assert_as_recorded(client, "plain")


def test_flags_for_sampling_an_adapter_and_a_draft(folders, tmp_path):
    with watched(tmp_path, folders, SERVERS["flags"]) as client:
        assert_as_recorded(client, "flags")
        assert_choices_differ_and_repeat(client)

        # A prompt of many parts is dropped too, when its client leaves.
        before = len(client.calls())
        with client.paced(0.1), client.begin({"prompt": "long " * 400}):
            wait_until(lambda: len(client.calls()) > before)
        client.text("other", max_tokens=1)
        assert len(client.calls()) < before + 30

        before = len(client.calls())
        with client.begin(ENDLESS) as endless:
            wait_until(lambda: len(client.calls()) > before)
            client.server.process.send_signal(signal.SIGINT)
            assert error_of(response_on(endless).data).code == "shutting_down"
        assert client.server.process.wait(timeout=60) == 0
    assert "Traceback" not in client.server.log.read_text()


def test_a_quantised_cache_and_a_chat_template(folders, tmp_path):
    with watched(tmp_path, folders, SERVERS["quantised"]) as client:
        assert_as_recorded(client, "quantised")
        assert_choices_differ_and_repeat(client)

        # One signal ends it even while the model hangs.
        before = len(client.calls())
        with client.paced(1000), client.begin(ENDLESS):
            wait_until(lambda: len(client.calls()) > before)
            client.server.process.send_signal(signal.SIGTERM)
            assert client.server.process.wait(timeout=60) == 0


def test_two_ranks(folders, tmp_path):
    with recording.start("ranks", folders, tmp_path) as server:
        client = Client(server, folders)
        assert_as_recorded(client, "ranks")
        with client.begin({**ENDLESS, "stream": True}) as leaving:
            leaving.recv(1)
            assert_choices_differ_and_repeat(client)
        assert client.refusal({"prompt": [999]}).param == "prompt"
        # Both ranks have dropped the endless request, or no other model could be loaded.
        assert client.text(model="@abc", temperature=0, max_tokens=3) == "aaa"
