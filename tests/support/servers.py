"""A web server and an S3 server on loopback, which count their requests and fail on demand."""

import itertools
import logging
import threading
from pathlib import Path

import pytest
from werkzeug.exceptions import NotFound
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

_buckets = itertools.count()


class Server:
    """`fault(request)` may give a status to reply with, or "lost" to do the work and then reply 503."""

    def __init__(self, application):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests, self.fault = [], lambda request: None
        self._application, self._turn = application, threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def _serve(self, environ, start_response):
        request = Request(environ)
        self.requests.append((request.method, request.path, request.headers.get("Range")))
        fault = self.fault(request)
        if fault in (None, "lost"):
            with self._turn:  # S3's conditional writes are atomic, and moto's are not
                reply = Response.from_app(self._application, environ, buffered=True)
        else:
            request.get_data()
        if fault is not None:
            reply = Response(status=503 if fault == "lost" else fault)
        return reply(environ, start_response)


@pytest.fixture
def web(tmp_path):
    """Serves the test's folder, with ranges."""

    @Request.application
    def files(request):
        path = tmp_path / request.path.lstrip("/")
        return send_file(path, request.environ) if path.is_file() else NotFound()

    with Server(files) as server:
        yield server


@pytest.fixture(scope="session")
def _s3_server():
    from moto.server import create_backend_app

    with Server(create_backend_app("s3")) as server:
        yield server


@pytest.fixture
def s3(_s3_server, monkeypatch):
    """The server, with a new `bucket` and a way to `upload` a folder to it."""
    import boto3

    server, name = _s3_server, f"bucket{next(_buckets)}"
    server.fault = lambda request: None
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "ENDPOINT_URL": server.url}
    for setting, value in (settings | {"DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{setting}", value)
    server.client, server.name, server.bucket = boto3.client("s3"), name, f"s3://{name}"
    server.client.create_bucket(Bucket=name)

    def upload(folder):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            key = path.relative_to(Path(folder).parent).as_posix()
            server.client.put_object(Bucket=name, Key=key, Body=path.read_bytes())
        return f"{server.bucket}/{Path(folder).name}"

    server.upload = upload
    server.requests.clear()
    return server
