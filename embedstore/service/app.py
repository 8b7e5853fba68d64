"""The application without its routes, and the server that runs it."""

import gc
import os
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from embedstore.errors import EmbedstoreError, InputError
from embedstore.service.access import Access
from embedstore.service.gate import DOCS_FILES, Gate
from embedstore.service.messages import ErrorReply, handle_error
from embedstore.service.metrics import Metrics

SHUTDOWN_SECONDS = 20


def new_app(
    access: Access, metrics: Metrics, lifespan: Callable[[FastAPI], AbstractAsyncContextManager[None]]
) -> FastAPI:
    app = FastAPIOffline(
        title="Embedstore",
        version=version("turtle-embedstore"),
        redoc_url=None,
        static_url=DOCS_FILES,
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=lifespan,
        responses={"4XX": {"model": ErrorReply, "description": "The request was refused."}},
        # The gate checks the token. This only tells the docs to ask for it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if access.token else None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for kind in (EmbedstoreError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle_error)
    app.add_middleware(Gate, access=access, metrics=metrics)
    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(
            f"Cannot listen at {host}, port {port} ({cause}); choose another --host or --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, which let requests finish."""
    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    gc.freeze()  # or each full collection would walk all of torch, and stall requests for 200 ms
    try:
        uvicorn.Server(config).run([listener])
    finally:
        gc.unfreeze()  # triton complains at exit of objects that were never collected
