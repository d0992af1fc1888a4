"""Failures, and the form that OpenAI's clients expect them in."""

import json

from tokensampler.server.fields import FieldError


class StartError(Exception):
    """The server cannot start: a flag is wrong, the model does not load or the port is taken."""


class ApiError(Exception):
    """Ends one request with this HTTP status."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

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
