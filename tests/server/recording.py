"""Requests whose answers from version 0.1.0 are kept in recorded.json.

    python -m tests.server.recording CHECKOUT

records them from the server in that checkout of commit 8d89479, with its own .venv.
"""

import base64
import io
import json
import os
import sys
import tempfile
import urllib.request
from pathlib import Path

from PIL import Image

from tests.mlx_lm import processes
from tests.mlx_lm.servers import COMMAND, serving
from tests.server.models import save_all
from tests.support.tiny_models import EOS

RECORDED = Path(__file__).with_name("recorded.json")
TEXT = "The ferry left the harbour"
HELLO = [{"role": "user", "content": "hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]

# Each server's flags. A word after @ stands for that model's folder, here and in a request.
SERVERS = {
    "plain": "--model @random --trust-remote-code",
    "flags": "--model @random --adapter-path @adapter --draft-model @drafter --num-draft-tokens 2 "
    "--temp 0.9 --top-p 0.9 --top-k 30 --min-p 0.01 --max 20 --prefill-step-size 8",
    "quantised": "--model @wide --kv-bits 4 --kv-group-size 32 --quantized-kv-start 0 "
    """--chat-template {{mark}}{{messages[0].content}} --chat-template-args {"mark":">"}""",
    "ranks": "--model @random --temp 0.9 --max-tokens 12",
}


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return file.getvalue()


def picture(url):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


def data_url(colour):
    return "data:image/png;base64," + base64.b64encode(png(colour)).decode()


def requests(server):
    """The bodies for one server. Each is sent as it is, and then streamed."""
    warm = {"temperature": 0.9, "max_tokens": 24}
    if server != "plain":
        hot = {"temperature": 1.5, "max_tokens": 16, "frequency_penalty": 1}
        inputs = {"prompt": TEXT}, {"messages": HELLO}
        return [{**given, **fields, "seed": 7} for given in inputs for fields in ({}, hot)]
    settings = [
        {"temperature": 0},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "seed": 2**64 - 1},
        {"top_p": 0, "repetition_penalty": 0, "xtc_probability": 0, "xtc_threshold": 0},
        {"repetition_penalty": 3, "presence_penalty": 1, "frequency_penalty": 0.5},
        {"repetition_penalty": 3, "repetition_context_size": 0, "presence_penalty": -2},
        {"presence_penalty": -3, "presence_context_size": 3},
        {"frequency_penalty": -1, "frequency_context_size": 5},
        {"logit_bias": {"97": 4, "98": "3.5"}, "banned_tokens": [32, 101]},
        {"allowed_tokens": [97, 98, 99], "dry_multiplier": 2, "dry_allowed_length": 1.0},
        {"allowed_tokens": [97, 98, 58], "dry_multiplier": 1, "dry_base": 3},
        {"allowed_tokens": [97, 98], "dry_multiplier": 3, "dry_penalty_last_n": 6},
        {"allowed_tokens": [97, 98], "dry_multiplier": 3, "dry_sequence_breakers": ["ab"]},
        {"typical_p": 0.7, "top_n_sigma": 1.5},
        {"epsilon_cutoff": 0.2, "eta_cutoff": 0.01, "min_tokens_to_keep": 3},
        {"top_h": 0.6},
        {"xtc_probability": 0.5, "xtc_threshold": 0.05},
        {"dynatemp_range": 0.8, "dynatemp_exponent": 2},
        {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.3},
        {"adaptive_target": 0.3, "adaptive_decay": 0.5},
        {"logit_bias": {str(EOS): 5}, "logprobs": True},
        {"logit_bias": {str(EOS): 5}, "unheard_of": 1},
        {"max_completion_tokens": 5},
        {"logit_bias": {"120": 5}, "stop": "x"},
        {"allowed_tokens": [97, 98, 99], "stop": ["cb", "", "ca"], "logprobs": True},
        {"stop": ["e", "2"], "max_tokens": 64},
        {"model": "@random", "adapters": "@adapter"},
        {"draft_model": "@drafter", "num_draft_tokens": 4, "frequency_penalty": 2},
        {"draft_model": "@drafter", "num_draft_tokens": 0, "mirostat": 2},
        {"model": "@padded", "banned_tokens": [0x7F]},
    ]
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    chats = [
        HELLO,
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}],
        [
            *HELLO,
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "rain"},
        ],
    ]
    agent = {"model": "@agent", "messages": HELLO, "tools": TOOLS, "temperature": 1}
    return [
        {"prompt": TEXT, "model": "@abc"},
        *({"prompt": TEXT, **warm, "seed": n, **fields} for n, fields in enumerate(settings)),
        *({"messages": messages, **warm, "seed": 5} for messages in chats),
        *({**agent, "seed": seed} for seed in range(8)),
        {**agent, "seed": 1, "chat_template_kwargs": {"open_thinking": True}},
        {**agent, "seed": 1, "max_tokens": 2},
        {"model": "@agent", "prompt": "go:", "temperature": 1, "seed": 1, "banned_tokens": [259]},
        *(
            {"model": "@seeing", "messages": picture(data_url(colour)), "max_tokens": 6}
            for colour in ("red", "blue")
        ),
    ]


def with_folders(value, folders):
    return folders[value[1:]] if isinstance(value, str) and value.startswith("@") else value


def start(name, folders, folder):
    flags = [with_folders(word, folders) for word in SERVERS[name].split()]
    command = processes.two_ranks(*COMMAND) if name == "ranks" else COMMAND
    return serving(folder, *flags, command=command)


def answer(server, body, folders, stream):
    """What a client reads from the answer, less the ids and times that change."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = {name: with_folders(value, folders) for name, value in body.items()}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(server.url + route, json.dumps(body).encode(), timeout=120) as response:
        lines = response.read().decode().splitlines()
    if stream:
        lines = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        assert lines.pop() == "[DONE]"
    chunks = [json.loads(line) for line in lines]
    assert {chunk["model"] for chunk in chunks} == {body.get("model", "default_model")}
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    parts = [choice.get("message") or choice.get("delta") or {} for choice in choices]
    texts = [c.get("text") or part.get("content") for c, part in zip(choices, parts, strict=True)]
    summary = {
        "text": "".join(filter(None, texts)),
        "reasoning": "".join(part.get("reasoning", "") for part in parts),
        "calls": [call["function"] for part in parts for call in part.get("tool_calls", ())],
        "finish_reason": choices[-1]["finish_reason"],
        "usage": [chunks[-1]["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion")],
    }
    if body.get("logprobs") and not stream:
        entries = choices[0]["logprobs"]["content"]
        summary["logprobs"] = [[entry["id"], round(entry["logprob"], 2)] for entry in entries]
    return {name: value for name, value in summary.items() if value}


def answers(server, name, folders):
    bodies = requests(name)
    return [answer(server, body, folders, stream) for body in bodies for stream in (False, True)]


if __name__ == "__main__":
    processes.ROOT = Path(sys.argv[1])
    sys.executable = os.path.join(sys.argv[1], ".venv/bin/python")
    with tempfile.TemporaryDirectory() as root:
        folders, lines = save_all(root), []
        for name in SERVERS:
            with start(name, folders, Path(root)) as server:
                rows = ",\n".join(map(json.dumps, answers(server, name, folders)))
            lines.append(f'"{name}": [\n{rows}\n]')
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
