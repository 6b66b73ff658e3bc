"""`snell serve --store` and `snell deploy`, through the official tritonclient."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import snell
import torch
import tritonclient.http as triton
from support import BUILD, DEVICE
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

# Never write it again. It has the model "lookup", and 2 requests by the key "a".
STORE_VERSION_1 = Path(__file__).parent / "data" / "store-version-1"
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


def eventually(holds, seconds=30):
    end = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < end
        time.sleep(0.01)


def is_running(process_id):
    """A zombie's sockets stay open until its last thread has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2].split()
        state, threads = fields[0], int(fields[17])
        return state != "Z" or threads > 1
    return False


class Server:
    def __init__(self, folder, *flags, **variables):
        self.folder = folder
        command = [BUILD / "snell", "serve", "--store", folder, "--port", "0", "--json"]
        command += ["--device", DEVICE, "--api-key", "a,b", *map(str, flags)]
        command += [] if "--search" in flags else ["--search", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables)
        self.url = json.loads(self.process.stdout.readline())["url"]
        self.address = self.url.removeprefix("http://")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(10) == 0

    def call(self, method, path, body=None, key="a", **headers):
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, body, {"Authorization": f"Bearer {key}", **headers})
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, text if path == "/metrics" else json.loads(text)

    def start_deploying(self, graph, *flags):
        command = [BUILD / "snell", "deploy", graph, "--url", self.url, "--api-key", "a,b", *flags]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def deploy(self, graph, *flags, status=0):
        process = self.start_deploying(graph, *flags)
        printed = process.communicate()[0]
        assert process.returncode == status, printed
        return printed

    def infer(self, model, key="a", binary=True, **arrays):
        inputs = [
            triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
                x, binary
            )
            for name, x in arrays.items()
        ]
        with triton.InferenceServerClient(self.address) as client:
            return client.infer(model, inputs, headers={"Authorization": f"Bearer {key}"})

    def check_lookup(self, ids=(3, 1), name="lookup", key="a"):
        result = self.infer(name, key, ids=np.array(ids, np.int32))
        np.testing.assert_array_equal(result.as_numpy("rows"), TABLE[list(ids)])
        np.testing.assert_array_equal(result.as_numpy("columns"), TABLE[list(ids)].T)

    def index(self):
        return {model["name"]: model for model in self.call("POST", "/v2/repository/index")[1]}

    def usage(self, key):
        return self.call("GET", "/v2/usage", key=key)[1]["models"]

    def metric(self, name):
        lines = self.call("GET", "/metrics")[1].splitlines()
        return sum(float(line.split()[1]) for line in lines if line.startswith(name + " "))

    def children(self):
        found = set()
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(stat.read_text().rpartition(") ")[2].split()[1]) == self.process.pid:
                    found.add(int(stat.parent.name))
        return found

    def folders(self):
        return list((self.folder / "graphs").iterdir())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")

    graph = snell.Graph()
    ids = graph.input("ids", [graph.symbol("batch", 1, 64, 8)], snell.DType.I32)
    rows = snell.index_select(graph.constant(TABLE), 0, ids)
    graph.output("rows", rows)
    graph.output("columns", snell.transpose(rows, 0, 1))
    graph.save(folder / "lookup.snell")

    # Its time, and the memory of its running sum, grow with the cube of n.
    graph = snell.Graph()
    n = graph.symbol("n", 1, 100_000, 2)
    x = graph.input("x", [n])
    cube = snell.sin(snell.reshape(x, [n, 1, 1]) * snell.reshape(x, [n, 1]) + x)
    graph.output("y", snell.sum(cube))
    graph.save(folder / "slow.snell")
    graph.output("z", snell.amax(snell.cumsum(cube, 2)))
    graph.save(folder / "hungry.snell")

    graph = snell.Graph()
    count = graph.state("count", np.zeros(1, np.float32))
    graph.update(count, count + 1)
    graph.output("y", count)
    graph.save(folder / "stateful.snell")
    return folder


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    limits = ["--max-upload", 2, "--max-store", 3, "--max-tensors", 1, "--max-run-seconds", 1]
    with Server(tmp_path_factory.mktemp("store"), *limits, "--max-memory", 1024) as server:
        server.deploy(files / "lookup.snell", "--batch", "batch")
        yield server
        server.check_lookup()


def test_tritonclient_runs_an_exported_model(server, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Tanh()).eval()
    x = torch.randn(4, 5)
    batch = torch.export.Dim("batch", max=16)
    snell.export(model, (x,), tmp_path / "net.snell", dynamic_shapes={"input": {0: batch}})
    assert "version 1" in server.deploy(tmp_path / "net.snell", "--batch", "input.size(0)")

    def key():  # The client adds to the headers that it is given.
        return {"headers": {"Authorization": "Bearer a"}}

    client = triton.InferenceServerClient(server.address)
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata(**key())["extensions"]
    assert client.is_model_ready("net", "1", **key())
    assert not client.is_model_ready("net", "2", **key()) and not client.is_model_ready(
        "no", **key()
    )
    declared = {"name": "input", "datatype": "FP32", "shape": [-1, 5]}
    assert client.get_model_metadata("net", **key())["inputs"] == [declared]
    assert client.get_model_config("net", **key())["output"][0]["dims"] == [-1, 3]
    client.unload_model("net", **key())
    assert not server.index()["net"]["loaded"]
    client.load_model("net", **key())
    assert any(
        m["name"] == "net" and m["loaded"] for m in client.get_model_repository_index(**key())
    )

    for binary, compression in [(True, None), (False, None), (True, "gzip"), (False, "deflate")]:
        given = triton.InferInput("input", [4, 5], "FP32").set_data_from_numpy(x.numpy(), binary)
        wanted = triton.InferRequestedOutput("output", binary_data=binary)
        result = client.infer(
            "net", [given], "1", [wanted], "é", request_compression_algorithm=compression, **key()
        )
        assert result.get_response()["id"] == "é"
        np.testing.assert_allclose(result.as_numpy("output"), model(x).detach(), atol=1e-5)
    assert client.async_infer("net", [given], **key()).get_result().as_numpy("output").shape == (
        4,
        3,
    )
    with pytest.raises(InferenceServerException, match="'sequence_"):
        client.infer("net", [given], sequence_id=5, **key())
    with pytest.raises(InferenceServerException, match="nothing at /v2/models/net/stats"):
        client.get_inference_statistics("net", **key())
    with pytest.raises(InferenceServerException, match="API key"):
        client.infer("net", [given])


def test_every_type_and_any_name_come_back_exactly(server, tmp_path):
    arrays = {
        "bool": np.array([True, False]),
        "i8": np.array([-128, 127], np.int8),
        "i64": np.array([-(2**63), 2**53 + 1]),
        "u64": np.array([2**64 - 1, 0], np.uint64),
        "f16": np.array([65504, 1e-7], np.float16),
        "f32": np.array([3, 1e20], np.float32),
        "f64": np.array([0.1, -1e-300]),
    }
    name = '../"*/ #include <é>\n{}'.format
    graph = snell.Graph()
    for dtype in arrays:
        graph.output(name(dtype), graph.input(dtype, [2], getattr(snell.DType, dtype.upper())))
    graph.save(tmp_path / "types.snell")
    server.deploy(tmp_path / "types.snell")
    inputs = [
        {"name": dtype, "datatype": np_to_triton_dtype(x.dtype), "shape": [2], "data": x.tolist()}
        for dtype, x in arrays.items()
    ]
    _, reply = server.call("POST", "/v2/models/types/infer", json.dumps({"inputs": inputs}))
    in_json = {output["name"]: output["data"] for output in reply["outputs"]}
    in_binary = server.infer("types", **arrays)
    for dtype, x in arrays.items():
        np.testing.assert_array_equal(np.array(in_json[name(dtype)], x.dtype), x)
        np.testing.assert_array_equal(in_binary.as_numpy(name(dtype)), x)


def test_requests_that_wait_are_batched_and_a_run_has_a_time_limit(server, files):
    server.deploy(files / "slow.snell")
    with ThreadPoolExecutor(10) as pool:
        for spoiled in (False, True):
            runs = server.metric("snell_store_runs_total")
            slow = pool.submit(server.infer, "slow", "b", x=np.ones(100_000, np.float32))
            eventually(lambda: server.metric("snell_http_requests") == 1)
            time.sleep(0.3)
            answers = [pool.submit(server.check_lookup, [i % 4] * (1 + i) + [2]) for i in range(8)]
            if spoiled:
                with pytest.raises(InferenceServerException, match="index out of range"):
                    server.check_lookup([4])
            for answer in answers:
                answer.result()
            assert spoiled or server.metric("snell_store_runs_total") - runs < 8
            with pytest.raises(InferenceServerException, match=r"504.*limit of 1 s"):
                slow.result()
    assert server.infer("slow", x=np.zeros(2, np.float32)).as_numpy("y") == 0
    assert list(server.usage("b")) == ["slow"] and server.usage("b")["slow"]["seconds"] >= 2
    assert server.usage("a")["slow"]["requests"] == 1 and server.usage("a")["slow"]["seconds"] < 1


def test_memory_is_limited(server, files, tmp_path):
    server.deploy(files / "hungry.snell")
    with pytest.raises(InferenceServerException, match=r"413.*limit of 1024 MiB"):
        server.infer("hungry", x=np.ones(1000, np.float32))
    assert server.infer("hungry", x=np.zeros(2, np.float32)).as_numpy("z") == 0

    # A constant of 2 GiB, which is computed when the graph is loaded.
    graph = snell.Graph()
    table = snell.cumsum(snell.expand(graph.constant(np.ones(1024, np.float32)), [2**19, 1024]), 1)
    graph.output("y", snell.index_select(table, 0, graph.input("i", [1], snell.DType.I32)))
    graph.save(tmp_path / "vast.snell")
    if DEVICE == "cpu":
        assert "limit of 1024 MiB" in server.deploy(tmp_path / "vast.snell", status=1)

    graph = snell.Graph()
    graph.output("y", snell.expand(graph.input("x", [1]), [2**20]))
    graph.save(tmp_path / "wide.snell")
    server.deploy(tmp_path / "wide.snell")
    with pytest.raises(InferenceServerException, match=r"413.*limit is 1 MiB"):
        server.infer("wide", x=np.ones(1, np.float32))


def test_a_bad_upload_is_refused_and_leaves_nothing(server, files, tmp_path):
    before = server.folders()
    compiled = tmp_path / "compiled"
    command = [BUILD / "snell", "compile", files / "lookup.snell", "-o", compiled]
    subprocess.run(command, check=True, capture_output=True)
    lookup = (files / "lookup.snell").read_bytes()
    for name, body, status, reason in [
        ("lookup", compiled.read_bytes(), 422, "cannot load graph: it is not a graph file"),
        ("lookup", lookup[:-1], 422, "cut short"),
        ("lookup", b"", 422, "not a graph file"),
        ("lookup?batch=rows", lookup, 422, "cannot batch along 'rows'"),
        ("x?batch=n", (files / "slow.snell").read_bytes(), 422, "'y' is []"),
        ("x", (files / "stateful.snell").read_bytes(), 422, "changes 'count'"),
        ("x", bytes(2**21 + 1), 413, "over the limit"),
        ("..", lookup, 400, "a model's name"),
        ("a%00b", lookup, 400, "a model's name"),
    ]:
        found, reply = server.call("PUT", f"/v2/repository/models/{name}", body)
        assert (found, reason in reply["error"]) == (status, True), reply
    assert "is not a graph file" in server.deploy(compiled, status=1)
    assert sorted(server.folders()) == sorted(before)

    graph = snell.Graph()
    graph.output("y", graph.constant(np.ones(400_000, np.float32)) * graph.input("x", []))
    graph.save(tmp_path / "large.snell")
    server.deploy(tmp_path / "large.snell")
    assert "the store is full" in server.deploy(tmp_path / "large.snell", "--name", "b", status=1)
    assert server.call("DELETE", "/v2/repository/models/large")[0] == 200
    server.deploy(tmp_path / "large.snell", "--name", "b")
    assert len(server.folders()) == len(before) + 1


def test_a_bad_request_is_refused_with_the_cause(server):
    def request(tail=b"", outputs=(), **changes):
        tensor = {"name": "ids", "datatype": "INT32", "shape": [1], "data": [0]} | changes
        head = json.dumps({"inputs": [tensor], "outputs": outputs}).encode()
        return head + tail, len(head)

    binary = {"data": None, "parameters": {"binary_data_size": 4}}
    for (body, length), status, reason in [
        ((b"{", 1), 400, "not valid JSON"),
        ((b"[]", 2), 400, "an object is needed"),
        ((b"[" * 100_000, 100_000), 400, "nested deeper"),
        ((b'{"inputs": []}', 14), 400, "'ids' is missing"),
        ((b"{}", 3), 400, "Inference-Header-Content-Length"),
        ((bytes(2**20 + 1), 0), 413, "over the limit"),
        (request(name="other"), 400, "no input 'other'"),
        (request(datatype="BYTES"), 400, "'BYTES' is not supported"),
        (request(datatype="FP32"), 400, "must be INT32 [-1], not FP32 [1]"),
        (request(shape=[-1]), 400, "not negative"),
        (request(shape=[2**40]), 400, "1099511627776 elements, not 1"),
        (request(shape=[0, 2**62, 2**62], data=[]), 400, "larger than any memory"),
        (request(shape=[65], data=[0] * 65), 400, "'batch' is 65"),
        (request(data=[2**31]), 400, "not a value of INT32"),
        (request(data=[0.5]), 400, "not a value of INT32"),
        (request(outputs=[{"name": "other"}]), 400, "no output 'other'"),
        (request(b"123", **binary), 400, "only 3 follow"),
        (request(bytes(5), **binary), 400, "1 bytes follow"),
    ]:
        found, reply = server.call(
            "POST", "/v2/models/lookup/infer", body, Inference_Header_Content_Length=length
        )
        assert (found, reason in reply["error"]) == (status, True), reply
    assert server.call("POST", "/v2/models/other/infer", b"{}")[0] == 404


def test_models_are_unloaded_and_come_back(files, tmp_path):
    with Server(tmp_path / "store", "--idle-seconds", 1, "--max-loaded", 1) as server:
        for name in ("one", "two", "two"):
            server.deploy(files / "lookup.snell", "--name", name)
        assert server.index()["two"]["version"] == "2" and len(server.folders()) == 2
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: server.check_lookup(name=name), ["one", "two"] * 4))
        runner_and_spare = server.children()
        assert len(runner_and_spare) == 2
        for process in runner_and_spare:
            os.kill(process, 9)
        eventually(lambda: not any(map(is_running, runner_and_spare)))
        server.check_lookup(name="one")
        server.check_lookup(name="two")
        eventually(lambda: len(server.children()) == 1)
        assert not server.index()["two"]["loaded"]
        (spare,) = server.children()
        server.check_lookup(name="two")
        eventually(lambda: not is_running(spare))  # It took the model, and ended with it.


def test_the_search_gives_way_to_requests_and_its_plan_takes_over(files, tmp_path):
    cache = str(tmp_path / "cache")
    with Server(tmp_path / "store", "--search", 1.5, SNELL_CACHE_DIR=cache) as server:
        server.deploy(files / "lookup.snell")
        first = server.children()
        eventually(lambda: server.metric("snell_store_searching") == 1)
        server.check_lookup()
        eventually(lambda: server.children() == first, seconds=0.9)
        assert server.index()["lookup"]["plan"] == "first"
        eventually(lambda: server.index()["lookup"]["plan"] == "searched")
        server.check_lookup()
        eventually(lambda: len(server.children()) == len(first))
        assert server.children() != first
        assert server.metric("snell_store_load_seconds_count") == 0


def test_what_was_acknowledged_survives_a_kill_and_nothing_else_does(files, tmp_path):
    folder = tmp_path / "store"
    with Server(folder) as server:
        server.deploy(files / "lookup.snell")
        server.check_lookup(key="b")
        usage = server.usage("b")
        server.process.kill()
        server.process.wait()

    stuck = tmp_path / "compiler"
    stuck.write_text(f"#!/bin/sh\necho $$ > '{tmp_path}/pid'\nexec sleep 60\n")
    stuck.chmod(0o755)
    with Server(folder, "--max-compile-seconds", 1, SNELL_CXX=str(stuck)) as server:
        assert server.usage("b") == usage and usage["lookup"]["requests"] == 1
        server.check_lookup()
        if DEVICE != "cpu":
            pytest.skip("only the CPU's compiler can be made to hang")
        assert "compiling took more than" in server.deploy(files / "slow.snell", status=1)
        (tmp_path / "pid").unlink()

        # One upload is half sent, and one that would replace "lookup" is being compiled.
        host, port = server.address.split(":")
        with socket.create_connection((host, int(port))) as half:
            half.sendall(b"PUT /v2/repository/models/half HTTP/1.1\r\nAuthorization: Bearer a\r\n")
            half.sendall(b"Content-Length: 100\r\n\r\nsnell graph")
            replacing = server.start_deploying(files / "slow.snell", "--name", "lookup")
            eventually(lambda: len(server.folders()) == 3 and (tmp_path / "pid").exists())
            eventually((tmp_path / "pid").read_text)
            processes = server.children() | {int((tmp_path / "pid").read_text())}
            server.process.kill()
            server.process.wait()
        assert replacing.wait() == 1
        eventually(lambda: not any(map(is_running, processes)), seconds=2)

    with Server(folder) as server:
        assert list(server.index()) == ["lookup"] and len(server.folders()) == 1
        server.check_lookup()


def test_a_wrong_way_to_serve_a_graph_is_refused(files, tmp_path):
    for words, reason in [
        ([files / "lookup.snell"], "`snell deploy` a graph file"),
        (["--store", tmp_path, "--quantize", "q8_0"], "--quantize requires MODEL"),
    ]:
        command = [BUILD / "snell", "serve", *words, "--port", "0"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=10)
        assert (done.returncode, reason in done.stderr) == (2, True), done.stderr


def test_a_store_of_version_1_still_serves_and_others_are_refused(tmp_path):
    def refusal():
        command = [BUILD / "snell", "serve", "--store", folder, "--port", "0"]
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stderr

    folder = shutil.copytree(STORE_VERSION_1, tmp_path / "store")
    with Server(folder) as server:
        assert server.usage("a")["lookup"]["requests"] == 2
        server.check_lookup()
        assert "another server has this store open" in refusal()
    with contextlib.closing(sqlite3.connect(folder / "store.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    assert "version 2, and this Snell reads up to 1" in refusal()
    (folder / "store.sqlite").unlink()
    assert "lists no store" in refusal()
    assert len(server.folders()) == 1
