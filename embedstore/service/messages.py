"""What requests and replies have in common. Errors have the shape of OpenAI's."""

import json
import logging
import re
from http import HTTPStatus
from typing import Annotated, Any

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from embedstore.errors import InputError
from embedstore.service import limits

_PAST_A_LIMIT = {"too_long", "string_too_long", "less_than_equal"}
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_log = logging.getLogger(__name__)

Name = Annotated[str, Field(max_length=200)]
Text = Annotated[str, Field(max_length=limits.TEXT_LENGTH)]
EncodedImage = Annotated[
    str,
    Field(max_length=limits.BODY_BYTES, description="A data: URI, bare base64, or a URL of an allowed host."),
]


class Message(BaseModel):
    """A misspelt field is an error, rather than a filter that silently does nothing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Images(Message):
    images: Annotated[list[EncodedImage], Field(min_length=1, max_length=limits.BATCH)]


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(BaseModel):
    error: Problem


def reply(content: Any, status: int = 200) -> Response:
    """For the busy routes: it writes arrays directly, and does not validate what we made ourselves."""
    return Response(
        orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, media_type="application/json"
    )


def without_paths(message: str) -> str:
    """For a message that was written for someone at the server's own terminal."""
    return re.sub(r"(?<![^\s'(])/[^\s',;)]+", "(a path)", message)


def error_reply(error: Exception) -> Response:
    param, headers = None, {}
    if isinstance(error, RequestValidationError):
        first = max(error.errors(), key=lambda found: (found["type"] in _PAST_A_LIMIT, len(found["loc"])))
        param = (
            str(first["loc"][1])[:100] if len(first["loc"]) > 1 and first["type"] != "json_invalid" else None
        )
        status, message = (
            413 if first["type"] in _PAST_A_LIMIT else 400,
            f"{param or 'The body'}: {first['msg']}.",
        )
        if isinstance(first.get("input"), bytes):
            message = "Send the body as JSON, with the header Content-Type: application/json."
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, InputError | limits.UnavailableError):
        status, message = getattr(error, "status", 400), str(error)
    else:
        _log.error("%s", error)
        status, message = 500, "The server failed; its log has the cause."
    kind = "invalid_request_error" if status == 400 else HTTPStatus(status).name.lower()
    body = json.dumps({"error": {"message": message, "type": kind, "param": param, "code": status}})
    return Response(body, status, headers | _ADVICE.get(status, {}), "application/json")


async def handle_error(_: Request, error: Exception) -> Response:
    return error_reply(error)
