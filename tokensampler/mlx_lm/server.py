"""mlx-lm's server with our sampler: subclasses that `main` puts in the place of its own.

Import this only after server_support.moved_names has found nothing.
"""

import contextlib
import json
import logging
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from http.server import ThreadingHTTPServer
from typing import Any

import mlx.core as mx
from mlx_lm import server as stock
from mlx_lm.models.cache import can_trim_prompt_cache
from mlx_lm.server import _run_http_server

from tokensampler.extras import model_source
from tokensampler.mlx_lm.pair import generation_kwargs
from tokensampler.mlx_lm.request_fields import check_texts, read_sampling
from tokensampler.terminal import escape_controls

# The fields that mlx-lm reads into attributes of the handler, with its flags' defaults applied.
_STOCK_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "xtc_probability",
    "xtc_threshold",
    "logit_bias",
    *(f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")),
    *(f"{kind}_context_size" for kind in ("repetition", "presence", "frequency")),
)
# What mlx-lm lets through to fail later. It takes `true` for a number.
_UNCHECKED_FIELDS = {
    "prompt": (str, "one string"),
    "messages": (list, "a list"),
    "tools": (list, "a list"),
    "chat_template_kwargs": (dict, "an object"),
    "stream_options": (dict, "an object"),
    "draft_model": (str, "a string"),
    "top_logprobs": (int, "a whole number"),
}


class StartError(Exception):
    """The server cannot start: a flag is wrong, the model does not load or the port is taken."""


class _BadRequestError(ValueError):
    """A fault of the request that shows only once the model's tokenizer is at hand."""


class _Refusal(BaseException):
    """A 400. It passes mlx-lm's `except Exception`, whose answer clients show with no reason."""


class Handler(stock.APIHandler):  # type: ignore[misc]
    """Checks a request in its own thread, where a fault costs the others nothing."""

    def do_POST(self) -> None:
        try:
            super().do_POST()
        except _Refusal as refusal:
            self._send_error(400, _error_json("invalid_request_error", refusal))
        except UnicodeDecodeError as error:  # mlx-lm would hang up without a word
            problem = ValueError(f"the request's body must be UTF-8: {error}")
            self._send_error(400, _error_json("invalid_request_error", problem))

    def validate_model_parameters(self) -> None:
        try:
            self._check_request()
        except ValueError as error:
            raise _Refusal(str(error)) from None
        # The seed goes with our settings. Given one, mlx-lm would not batch the request.
        self.seed = None

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        request.sampling = self.sampling
        try:
            super().handle_completion(request, stop_words)
        except ConnectionError:
            logging.info("The client has left")
        except Exception as error:  # mlx-lm would hang up without a word
            logging.exception("A request failed")
            body = _error_json("server_error", error)
            if self.stream:
                self.wfile.write(b"data: %s\n\n" % body)
            else:
                self._headers_buffer: list[bytes] = []  # the 200 has not been sent yet
                self._send_error(500, body)

    def _check_request(self) -> None:
        for name in "xtc_probability", "xtc_threshold":  # JavaScript writes 1.0 as 1
            if type(value := getattr(self, name)) is int and value in (0, 1):
                setattr(self, name, float(value))
        try:
            super().validate_model_parameters()
        except (TypeError, OverflowError) as error:  # from float() of a bias
            raise ValueError(f"logit_bias must map token ids to numbers: {error}") from None
        for name, (kind, described) in _UNCHECKED_FIELDS.items():
            if (value := self.body.get(name)) is not None and type(value) is not kind:
                raise ValueError(f"{name} must be {described}, but is a {type(value).__name__}")
        if not all(isinstance(message, dict) for message in self.body.get("messages") or ()):
            raise ValueError("messages must each be an object with a role and content")
        stop = self.body.get("stop") or []
        check_texts("stop", [stop] if isinstance(stop, str) else stop)
        check_texts("prompt", [self.body.get("prompt") or ""])
        self.stream_options = {"include_usage": False, **(self.body.get("stream_options") or {})}
        self.sampling = read_sampling(self.body | {n: getattr(self, n) for n in _STOCK_FIELDS})

    def _send_error(self, status: int, body: bytes) -> None:
        self._set_completion_headers(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _error_json(kind: str, error: BaseException) -> bytes:
    return json.dumps({"error": {"message": str(error), "type": kind}}).encode()


class Generator(stock.ResponseGenerator):  # type: ignore[misc]
    """The generation thread, which no request can end."""

    def __init__(self, model_provider: Any, prompt_cache: Any) -> None:
        flags = model_provider.cli_args
        defaults = {"top_p": flags.top_p, "top_k": flags.top_k, "min_p": flags.min_p}
        try:
            read_sampling({"temperature": flags.temp, **defaults})
        except ValueError as error:
            raise StartError(str(error)) from None
        self._loaded: Future[None] = Future()
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # the queues of open requests
        self._has_served = False
        super().__init__(model_provider, prompt_cache)
        try:
            self._loaded.result()
        except Exception as error:
            self.stop_and_join()
            reason = f"{type(error).__name__}: {error}"
            raise StartError(f"cannot load the model {flags.model!r} ({reason})") from error
        except KeyboardInterrupt:
            self.stop_and_join()
            raise

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Queue a request. This one method runs in the handler's thread."""
        try:
            return super().generate(*args, **kwargs)
        except _BadRequestError as error:
            raise _Refusal(str(error)) from None

    def _run_generate(self) -> None:
        try:
            super()._run_generate()
        finally:
            # Left to the thread's own end, MLX's clean-up races with Python's exit, and aborts.
            mx.clear_streams()

    def _generate(self) -> None:
        try:
            if (model := self.model_provider.cli_args.model) is not None:
                model_source(model)
            self.model_provider.load_default()  # here, since MLX ties a model to its thread
        except Exception as error:
            self._loaded.set_exception(error)
            return
        self._loaded.set_result(None)
        while True:
            try:
                super()._generate()
                return
            except Exception as error:
                if not self._has_served:  # then no request is the cause, and a retry is no cure
                    raise
                logging.exception("Generation failed, and starts over without the open requests")
                for queue in list(self._waiting):
                    queue.put(RuntimeError(f"generation failed: {error}"))
                self._has_served = False

    def _next_request(self, timeout: float | None = None) -> Any:
        request = super()._next_request(timeout)
        if request is not None:
            self._waiting.add(request[0])
            self._has_served = True
        return request

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        """Also do all else that can fail for a request: only here does mlx-lm confine a failure."""
        try:
            sampler = request.sampling.sampler(tokenizer)
        except ValueError as error:
            raise _BadRequestError(str(error)) from error
        try:
            tokenized = super()._tokenize(tokenizer, request, args)
            prompt = tokenized[0]
            if not isinstance(prompt, list) or {type(token) for token in prompt} != {int}:
                raise ValueError("the prompt must come to a list of one token id or more")
            self._make_state_machine(self.model_provider.model_key, tokenizer, args.stop_words)
            args.pair = generation_kwargs(sampler, prompt=prompt)
        except Exception as error:
            field = "messages" if request.request_type == "chat" else "prompt"
            raise _BadRequestError(f"{field} cannot be used: {error}") from error
        args.num_draft_tokens = max(args.num_draft_tokens, 1)  # the same tokens; see history.py
        return tokenized


class PromptCache(stock.LRUPromptCache):  # type: ignore[misc]
    """A cache whose hits give the scores that a miss would."""

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        cache, rest = super().fetch_nearest_cache(model, tokens)
        if not rest:  # the model needs a token to run on
            cache, rest = super().fetch_nearest_cache(model, tokens[:-1])
            rest = rest + tokens[-1:]
        return cache, rest

    def insert_cache(self, model: Any, tokens: list[int], prompt_cache: Any, **kind: Any) -> None:
        _, _, draft_model = model
        if draft_model is not None:
            # Drafting leaves each layer a few tokens short of the text or past it, and a later
            # hit trims by the length of the key. So cut all to what every layer holds.
            lengths = [getattr(layer, "offset", None) for layer in prompt_cache]
            if None in lengths or not can_trim_prompt_cache(prompt_cache):
                return
            tokens = tokens[: min(n for n in lengths if n is not None)]
            for layer in prompt_cache:
                layer.trim(layer.offset - len(tokens))
        if tokens:
            super().insert_cache(model, tokens, prompt_cache, **kind)


class _HTTPServer(ThreadingHTTPServer):
    request_queue_size = 128  # with the default of 5, a burst of clients is refused or kept waiting


def _listen(host: str, port: int, generator: Generator) -> None:
    try:
        _run_http_server(host, port, generator, _HTTPServer, Handler)
    except (OSError, OverflowError, UnicodeError) as error:
        raise StartError(f"cannot listen on {host} port {port} ({error})") from error
    finally:
        generator.stop_and_join()  # or its thread would keep the process alive


def _escape_record(record: logging.LogRecord) -> bool:
    """mlx-lm logs request bodies and the model's text."""
    record.msg, record.args = escape_controls(record.getMessage()), None
    return True


@contextlib.contextmanager
def replaced(module: Any, **names: Any) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in names}
    vars(module).update(names)
    try:
        yield
    finally:
        vars(module).update(originals)


def main() -> None:
    """`mlx_lm.server.main()`, with our sampler."""
    logging.getLogger().addFilter(_escape_record)
    with replaced(
        stock,
        ResponseGenerator=Generator,
        LRUPromptCache=PromptCache,
        _make_sampler=lambda args, tokenizer: args.pair["sampler"],
        _make_logits_processors=lambda args: args.pair["logits_processors"],
        _run_http_server=_listen,
    ):
        stock.main()
