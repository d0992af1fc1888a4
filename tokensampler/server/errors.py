"""Failures, and the form that OpenAI's clients expect them in."""

import functools
import json
import logging

from tokensampler.server.schema.fields import FieldError

log = logging.getLogger(__name__)


class StartError(Exception):
    """The server cannot start: a flag is wrong, the model does not load or the port is taken."""


class ApiError(Exception):
    """Ends one request with this HTTP status."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def __reduce__(self) -> tuple[object, ...]:
        rebuild = functools.partial(ApiError, param=self.param, code=self.code)
        return rebuild, (self.status, str(self))

    def as_json(self) -> dict[str, str | None]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def body(self) -> bytes:
        return json.dumps({"error": self.as_json()}).encode()


def as_api_error(error: Exception) -> ApiError:
    """A copy without the traceback, whose frames would keep a model's arrays alive."""
    if isinstance(error, ApiError):
        return ApiError(error.status, str(error), param=error.param, code=error.code)
    if isinstance(error, FieldError):
        return ApiError(400, str(error), param=error.field)
    return ApiError(500, f"generation failed: {error}")


def reported(error: Exception) -> ApiError:
    """The same, and in the log too unless it is the request's fault."""
    if not isinstance(error, ApiError | FieldError):
        log.error("A request failed", exc_info=error)
    return as_api_error(error)
