"""`snell.ray_serve` on a Ray cluster of one node, which connects to loopback alone.

While it runs, each of Ray's replicas listens on every address, which no setting changes.
"""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("SNELL_BUILD_DIR", ROOT / "build")).resolve()
sys.path.append(str(ROOT / "bench"))

from serve_client import Client, Refused  # noqa: E402

pytestmark = pytest.mark.skipif(
    not find_spec("ray"), reason="needs `pip install 'ray[serve]'`, which takes a minute and 400 MB"
)

LOOKUP = next((ROOT / "tests/python/data/store-version-1/graphs").glob("*/graph"))
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 256}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def eventually(holds, seconds=120):
    end = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < end
        time.sleep(0.1)


def servers_of(model):
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if command.read_bytes().startswith(b"snell\0serve\0" + bytes(model)):
                found.append(int(command.parent.name))
    return found


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    # Without this file Ray asks the clouds' metadata addresses where it runs, even if it reports
    # no usage. It asks them about a TPU too, and finds its own address by a route to 8.8.8.8.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name, value in {
        "HOME": tmp_path,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # On any system, this means loopback alone.
        "PATH": f"{BUILD}:{os.environ['PATH']}",
        "PYTHONPATH": ROOT / "python",
        "SNELL_API_KEY": "other,key",
        "SNELL_CACHE_DIR": BUILD / "test-cache",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert "ray" not in sys.modules, "it reads its variables when it is imported"
    import ray
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as short_path:
        resources = {"num_cpus": 2, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
        ray.init("local", include_dashboard=False, _temp_dir=short_path, **resources)
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            client = Client(f"http://127.0.0.1:{port}")
            client.headers = {"Authorization": "Bearer key"}
            yield client
        finally:
            ray.shutdown()


def test_replicas_scale_from_zero_and_back(proxy, tmp_path):
    from ray import serve
    from snell.ray_serve import build

    with pytest.raises(ValueError, match="replicas: the arguments are"):
        build({"replicas": "2"})
    config = json.loads((ROOT / "bench/llama-3-8b/config.json").read_text())
    tokens = {"bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | SIZES | HEADS | tokens))
    arguments = {
        "serve": f"{tmp_path} --random-weights --name a/b --device cpu --threads 1 --max-batch 1",
        "deploy": f"{LOOKUP} --name lookup --batch batch",
        "max_replicas": "2",
        "idle_seconds": "3",
    }
    serve.run(build(arguments))
    assert not servers_of(tmp_path)

    expected = proxy.complete([1, 2, 3], 20).ids
    assert len(servers_of(tmp_path)) == 1
    assert proxy.json("/v1/models/a%2Fb")["id"] == "a/b"
    tensor = {"name": "ids", "datatype": "INT32", "shape": [1], "data": [2]}
    rows = {"inputs": [tensor], "outputs": [{"name": "rows"}]}
    assert proxy.json("/v2/models/lookup/infer", rows)["outputs"][0]["data"] == [6, 7, 8]
    with pytest.raises(Refused, match="400.*'n'"):
        proxy.json("/v1/completions", {"prompt": [1], "n": 0})
    with pytest.raises(Refused, match="405.*one replica"):
        proxy.json("/v2/repository/models/lookup", LOOKUP.read_bytes(), "PUT")
    with pytest.raises(Refused, match="401"):
        Client(proxy.url).json("/v1/models")

    # A client that leaves ends its work, and so it was streamed to.
    proxy.complete([1], 8000, leave_after=1, n=64)
    eventually(lambda: proxy.metrics()["snell_http_requests"] == 0)
    assert proxy.metrics()["snell_completion_tokens_total"] < 32 * 8000

    # Long requests hold the one replica until a second has joined it.
    body = json.dumps({"prompt": [1], "n": 64, "max_tokens": 8000, "ignore_eos": True})
    with contextlib.ExitStack() as stack:
        for _ in range(60):
            connection = stack.enter_context(contextlib.closing(proxy.connect()))
            connection.request("POST", "/v1/completions", body, proxy.headers)
        eventually(lambda: len(servers_of(tmp_path)) == 2)
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(lambda _: proxy.complete([1, 2, 3], 20).ids, range(8))] == [expected] * 8

    eventually(lambda: not servers_of(tmp_path))
    assert proxy.complete([1, 2, 3], 20).ids == expected
    serve.shutdown()
    eventually(lambda: not servers_of(tmp_path))
