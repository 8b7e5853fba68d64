"""`embedstore serve`, as a real process on loopback."""

import base64
import socket
from pathlib import Path

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

import processes


def data_uri(image):
    data = image if isinstance(image, bytes) else Path(image).read_bytes()
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


class Served(httpx2.Client):
    def __init__(self, arguments, settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(base_url=self.url, timeout=120, trust_env=False)
        self.process = processes.start(
            processes.command, ["serve", "--port", self.port, *arguments], settings
        )
        processes.wait_until(self._is_up)

    def json(self, path, body=None, **query):
        reply = self.get(path, params=query) if body is None else self.post(path, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def refusal(self, path, body=None, **options):
        """The status and the message, as one text."""
        reply = self.request(
            "GET" if body is None and "content" not in options else "POST", path, json=body, **options
        )
        return f"{reply.status_code} {reply.json()['error']['message']}"

    def metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"embedstore_{name}"
        )

    def wait_for(self, job, *states):
        processes.wait_until(lambda: self.json(f"/v1/jobs/{job}")["state"] in (*states, "failed"))
        return self.json(f"/v1/jobs/{job}")

    def stop(self):
        self.process.terminate()
        self.process.join(60)

    def _is_up(self):
        assert self.process.is_alive()
        try:
            return self.get("/health").is_success
        except httpx2.TransportError:
            return False


@pytest.fixture
def serve(tiny_clip):
    """`limits` override those of embedstore.service.limits."""
    started = []

    def serve(*arguments, **limits):
        settings = {f"embedstore.service.limits.{name}": value for name, value in limits.items()}
        started.append(Served(["--model", tiny_clip, *arguments], settings))
        return started[-1]

    yield serve
    for server in started:
        server.close()
