"""schemathesis against the server's own page. The server has one model and fetches no image."""

import collections
import json

import hypothesis
import pytest
import requests
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.server.clients import wait_until
from tests.server.recording import HELLO, TOOLS

pytestmark = pytest.mark.slow

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def schema(guarded):
    return schemathesis.openapi.from_dict(json.loads(guarded.send("/openapi.json").data))


def statuses(guarded, strategy, examples, change=lambda body, data: body):
    seen = collections.Counter()

    @hypothesis.settings(max_examples=examples, phases=[hypothesis.Phase.generate])
    @hypothesis.given(strategy, hypothesis.strategies.data())
    def check(case, data):
        if isinstance(case.body, dict):
            # A request may ask for an endless text, and would get one.
            case.body = change(case.body, data) | {"max_completion_tokens": 3}
        response = case.call(guarded.server.url, session, guarded.headers)
        case.validate_response(response, checks=CHECKS)
        seen[response.status_code] += 1

    with requests.Session() as session:
        session.trust_env = False
        check()
    return seen


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_no_request_gets_a_5xx(guarded, schema, path, mode):
    strategy = schema[path]["POST"].as_strategy(generation_mode=mode)
    assert statuses(guarded, strategy, 25).total() == 25


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_nor_does_one_that_reaches_the_model(guarded, schema, path):
    def few(body, data):
        names = hypothesis.strategies.sampled_from(sorted(body))
        kept = data.draw(hypothesis.strategies.lists(names, max_size=4))
        return {name: body[name] for name in kept} | {
            "prompt": "a",
            "messages": HELLO,
            "tools": TOOLS,
        }

    assert statuses(guarded, schema[path]["POST"].as_strategy(), 60, few)[200] > 10


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/{name}", "/health"])
def test_the_other_routes(guarded, schema, path):
    wait_until(lambda: guarded.send("/health").status == 200)
    assert statuses(guarded, schema[path]["GET"].as_strategy(), 10)
