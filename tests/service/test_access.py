import subprocess
import sys
from pathlib import Path

import pytest
from starlette.datastructures import Headers
from werkzeug.utils import redirect

from embedstore import InputError
from embedstore.service.access import Access
from servers import Server
from serving import data_uri

TOKEN = "0123456789abcdef"


def test_any_other_address_needs_a_token(cli):
    assert "needs a token" in cli.refused("serve", "--host", "0.0.0.0")
    assert "needs a token" in cli.refused("serve", "--hostname", "cache.example")
    assert "at least 16" in cli.refused("serve", "--token", "short")


@pytest.mark.parametrize(
    ("host", "is_known"),
    [
        ("cache.example:80", True),
        ("CACHE.example", True),
        ("192.0.2.7:1", True),
        ("[::1]:1", True),
        ("other.example", False),
        ("localhost.example", False),
        ("localhost@other.example", False),
        ("", False),
    ],
)
def test_the_names_of_a_shared_server(host, is_known):
    access, headers = Access("0.0.0.0", TOKEN, ["cache.example"]), Headers({"host": host})
    if is_known:
        assert access.check(headers, is_public=True) is None
    else:
        with pytest.raises(InputError, match="--hostname"):
            access.check(headers, is_public=True)


def test_foreign_hosts_and_sites_and_paths_are_refused(serve, store, photos, tiny_clip, cli):
    store.embed(photos / "red", tiny_clip)
    server, body = serve(), {"input": "a heron"}
    for headers in (
        {"Host": "other.example"},
        {"Host": "192.0.2.7"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert server.refusal("/v1/embeddings", body, headers=headers).startswith("403")
        assert server.refusal("/v1/datasets/red/image?key=r00.png", headers=headers).startswith("403")
    assert server.metric("computed_total") == 0
    assert server.post("/v1/embeddings", json=body, headers={"Origin": server.url}).is_success
    assert server.get("/", headers={"Sec-Fetch-Site": "cross-site"}).is_success

    for name in (str(photos), "photos", "../datasets/red"):
        assert server.refusal("/v1/search", {"dataset": name, "text": "a"}).startswith("404")
        assert server.refusal("/v1/jobs", {"dataset": name}).startswith("404")
    for key in ("../green/g00.png", str(photos / "red/r00.png")):
        assert server.refusal("/v1/datasets/red/image", params={"key": key}).startswith("404")
    assert server.get("/web/%2e%2e/service.py").status_code == 404 and len(store.datasets()) == 1
    assert "Another server is using" in cli.refused("serve", "--port", 0, "--model", tiny_clip)
    assert "Cannot listen" in cli.refused("serve", "--port", server.port)


def test_urls_are_fetched_only_from_allowed_hosts(serve, web, photos):
    with Server(redirect(f"{web.url}/photos/red/r00.png")) as redirecting, Server(None) as other:
        hosts = [f"--fetch-from={s.url.removeprefix('http://')}" for s in (web, redirecting)]
        server = serve(*hosts, "--token", TOKEN, URL_BYTES=20_000)
        assert server.refusal("/models").startswith("401") and server.get("/health").is_success
        assert server.refusal("/metrics", headers={"Authorization": f"Bearer {TOKEN}x"}).startswith("401")
        server.headers["Authorization"] = f"Bearer {TOKEN}"

        def refusal(url):
            return server.refusal("/embeddings", {"input": url, "modality": "image"})

        assert "--fetch-from" in refusal(f"{other.url}/a.png")
        assert "--fetch-from" in refusal(f"{web.url}@{other.url.removeprefix('http://')}/a.png")
        assert "answered 302" in refusal(f"{redirecting.url}/a.png")
        assert not web.requests and not other.requests
    Path("large.png").write_bytes(bytes(30_000))
    assert refusal(f"{web.url}/large.png").startswith("413")
    inputs = [f"{web.url}/photos/red/r00.png", data_uri("photos/red/r00.png")]
    fetched, sent = server.json("/embeddings", {"input": inputs, "modality": "image"})["data"]
    assert fetched["embedding"] == sent["embedding"]


def test_schemathesis_finds_no_server_error(serve, cli, photos, tiny_clip):
    cli.json("discover", "photos", "-k", 3, "--model", tiny_clip, "--no-names", "--out", "run")
    Path("schemathesis.toml").write_text(
        '[parameters]\n"path.run" = "run"\n"path.dataset" = "photos"\n"query.cluster" = "cluster 0"\n'
    )
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{serve('run', WAITING_JOBS=0).url}/openapi.json",
    ]
    options = [
        "--checks=not_a_server_error,response_schema_conformance",
        "--phases=examples,coverage,fuzzing",
        "--max-examples=15",
        "--seed=0",
    ]
    result = subprocess.run([*command, *options], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[-6000:]
