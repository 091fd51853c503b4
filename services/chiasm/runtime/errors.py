"""The errors that reach a client or an operator. Their messages never hold prompts or media."""

from typing import ClassVar, Self


class StartupError(Exception):
    """A command cannot start. The message is one line that names the fix."""


class RequestError(Exception):
    """A request failed. This base class is an internal error; subclasses name other causes."""

    http_status: ClassVar[int] = 500
    default_code: ClassVar[str] = "internal_error"
    # The role of the peer that returned this error. Copies drop it, so that a service which passes
    # the error on is not taken for its source.
    peer_role: str | None = None

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.message = message
        self.param = param
        self.code = code or self.default_code

    def __str__(self) -> str:
        return self.message

    def detached(self) -> Self:
        """A copy without the traceback, whose frames would keep a request's buffers alive."""
        return type(self)(self.message, self.param, self.code)

    def at(self, param: str) -> "RequestError":
        """The same error, naming the part of the request that caused it."""
        return type(self)(f"{param}: {self.message}", param, self.code)


class InvalidRequest(RequestError):
    http_status = 400
    default_code = "invalid_request"


class Unauthorized(RequestError):
    http_status = 401
    default_code = "invalid_api_key"


class Forbidden(RequestError):
    http_status = 403
    default_code = "forbidden_origin"


class NotFound(RequestError):
    http_status = 404
    default_code = "not_found"


class MediaChanged(RequestError):
    """A URL gave other bytes when it was fetched again. OpenAI clients retry a 409."""

    http_status = 409
    default_code = "media_changed"


class Conflict(RequestError):
    http_status = 409
    default_code = "conflict"


class TooLarge(RequestError):
    http_status = 413
    default_code = "request_too_large"


class HeadersTooLarge(TooLarge):
    http_status = 431


class Overloaded(RequestError):
    """A bound was reached. Another replica, or a later try, may succeed."""

    http_status = 429
    default_code = "overloaded"


class Unavailable(RequestError):
    """A service is starting, draining or gone. Another replica may succeed."""

    http_status = 503
    default_code = "unavailable"


class UpstreamUnavailable(Unavailable):
    """A service timed out waiting for another one, so trying its other replicas would not help."""


class StorageUnavailable(UpstreamUnavailable):
    """The database or the object store is down or full. Nothing has been changed."""

    default_code = "storage_unavailable"
