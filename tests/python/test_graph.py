"""The graph API from Python, and `snell.export`."""

import json
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
import snell
import torch
from support import BUILD, DEVICE, needs_cuda, randn
from torch import nn
from torch.export import Dim


def run(graph, **inputs):
    results = snell.compile(graph, device=snell.Device(DEVICE)).run(inputs)
    return {name: torch.from_dlpack(value).to(DEVICE) for name, value in results.items()}


def load(path):
    return snell.Graph.load(path, snell.Device(DEVICE))


def test_a_graph_runs_on_numpy_arrays_of_any_length():
    w = np.arange(12, dtype=np.float32).reshape(4, 3)
    graph = snell.Graph()
    rows = graph.symbol("rows")
    x = graph.input("x", [rows, 4])
    y = snell.relu(x @ graph.constant(w)) / rows
    assert (y.shape, y.dtype, repr(2 * rows + 1)) == ([rows, 3], snell.DType.F32, "2*rows + 1")
    graph.output("y", 1 - y)
    program = snell.compile(graph, device=snell.Device(DEVICE))
    for data in (np.ones((2, 4), np.float32), -np.eye(4, dtype=np.float32)):
        expected = 1 - np.maximum(data @ w, 0) / len(data)
        np.testing.assert_allclose(np.from_dlpack(program.run({"x": data})["y"]), expected)
        np.testing.assert_allclose(
            np.from_dlpack(snell.interpret(graph, {"x": data})["y"]), expected
        )
    assert program.report().kernels[0].terms in str(program.report())


def test_state_and_outputs_are_written_into_the_callers_tensors():
    total, out = torch.zeros(2, 3, dtype=torch.bfloat16, device=DEVICE)
    graph = snell.Graph()
    state = graph.state("total", total)
    graph.update(state, state + 1)
    graph.output("twice", state * 2)
    program = snell.compile(graph, device=snell.Device(DEVICE))
    torch.testing.assert_close(total, out)
    for _ in range(3):
        program.run(outputs={"twice": out})
    assert (total.tolist(), out.tolist()) == ([3] * 3, [4] * 3)


def late_ones():
    """A tensor that the current stream fills with ones, after a long wait."""
    x = torch.zeros(4096, device=DEVICE)
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)
    return x.add_(1)


@needs_cuda
def test_a_run_waits_for_the_stream_that_computes_its_input():
    graph = snell.Graph()
    graph.output("y", snell.sum(graph.input("x", [4096])))
    program = snell.compile(graph, device=snell.Device(DEVICE))
    with torch.cuda.stream(torch.cuda.Stream()):
        for needs_gradient in (False, True, False):
            x = late_ones().requires_grad_(needs_gradient)
            assert torch.from_dlpack(program.run({"x": x})["y"]).item() == 4096


@needs_cuda
def test_a_buffer_is_ready_for_the_stream_that_takes_it():
    for _ in range(2):  # The first pass loads PyTorch's kernels, which waits for every stream.
        with torch.cuda.stream(torch.cuda.Stream()):
            buffer = snell.Buffer(late_ones())
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.from_dlpack(buffer).sum().item() == 4096


def test_ctrl_c_ends_a_search():
    graph = snell.Graph()
    x = graph.input("x", [256, 256])
    graph.output("y", snell.softmax(x @ x, -1))
    device = snell.Device(DEVICE)
    snell.compile(graph, device=device)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    start = time.monotonic()
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        snell.compile(graph, device=device, search_seconds=60)
    assert time.monotonic() - start < 10


def test_mistakes_are_named():
    graph = snell.Graph()
    x = graph.input("x", [2, 3])
    graph.output("y", -x)
    frozen = np.broadcast_to(np.zeros((2, 3), np.float32), (2, 3))
    program = snell.compile(graph, device=snell.Device(DEVICE))
    mistakes = {
        "cannot contract": lambda: x @ x,
        "not true or false": lambda: bool(x > 0),
        "list is not a dense row-major array": lambda: program.run({"x": [1.0]}),
        "ndarray is not a dense row-major": lambda: program.run({"x": np.ones((3, 2), "f").T}),
        "must hold bools, integers": lambda: program.run({"x": np.ones((2, 3), np.complex64)}),
        r"must be f32\[2, 3\], not f64": lambda: program.run({"x": np.ones((2, 3))}),
        "output 'y' is read-only": lambda: program.run({"x": frozen}, {"y": frozen}),
        "state 's' is read-only": lambda: graph.state("s", frozen),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(snell.Error, match=message):
            mistake()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.register_buffer("shift", torch.randn(16), persistent=False)

    def forward(self, ids, scale):
        hidden = self.layer(self.embed(ids) * scale + self.shift)
        return {"hidden": hidden, "pooled": hidden.mean(1), "nothing": None}


def test_an_exported_model_takes_new_sizes_and_needs_no_python(tmp_path):
    model, path = Classifier().to(DEVICE).eval(), tmp_path / "model.snell"
    shapes = {"ids": {0: Dim("batch"), 1: Dim("length", max=64)}, "scale": None}
    ids = torch.randint(0, 20, (5, 65), device=DEVICE)
    snell.export(model, (ids[:2, :7].contiguous(), randn()), path, dynamic_shapes=shapes)
    graph = load(path)
    for batch, length in ((5, 64), (1, 1)):
        inputs = {"ids": ids[:batch, :length].contiguous(), "scale": randn()}
        expected = {name: x for name, x in model(**inputs).items() if x is not None}
        torch.testing.assert_close(run(graph, **inputs), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(snell.Error, match=r"'ids.size\(1\)' is 65, over its limit of 64"):
        run(graph, ids=ids, scale=randn())

    command = [BUILD / "snell", "explain", path, "--json", "--no-libraries", "--device", DEVICE]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert any("repair-scale" in kernel["rules"] for kernel in report["graph"]["kernels"])


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x, sign):
        self.total.add_(x * sign)
        x.zero_()
        return self.total * 2, x.size(0)


def test_a_buffer_that_changes_is_exported_as_state(tmp_path):
    snell.export(Accumulator(), {"x": torch.ones(3), "sign": -1}, tmp_path / "sum.snell")
    graph = load(tmp_path / "sum.snell")
    for expected in (-4, -10):
        x = torch.full((3,), 3.0, device=DEVICE)
        results = run(graph, x=x)
        assert (results["output_0"].tolist(), results["output_1"].item()) == ([expected] * 3, 3)
        assert not x.any()


def test_a_size_may_be_a_multiple_of_a_symbol(tmp_path):
    def function(x):
        return x.view(-1, 2).sum(1)

    path, x = tmp_path / "pairs.snell", randn(10)
    snell.export(function, [randn(6)], path, dynamic_shapes=[{0: 2 * Dim("pairs")}])
    torch.testing.assert_close(run(load(path), x=x)["output"], function(x))
    with pytest.raises(snell.Error, match="the input 'x' must be"):
        run(load(path), x=randn(7))


@pytest.mark.parametrize("function", [lambda x: x[1] + x, lambda x: x[:2].sum() + x])
def test_a_size_of_one_is_refused_if_the_model_needs_two(function, tmp_path):
    snell.export(function, [randn(6)], tmp_path / "a", dynamic_shapes=[{0: Dim.DYNAMIC}])
    with pytest.raises(snell.Error, match="is 1, under its least value"):
        run(load(tmp_path / "a"), x=randn(1))


@pytest.mark.parametrize("two", [Dim("rows", min=2), Dim.DYNAMIC(min=2)], ids=["named", "hint"])
def test_a_stated_least_size_is_kept(two, tmp_path):
    def function(x):
        return x * 2 if x.size(1) > 1 else x * 100

    snell.export(function, [randn(3, 4)], tmp_path / "a", dynamic_shapes=[[Dim("any"), two]])
    graph = snell.Graph.load(tmp_path / "a")
    snell.interpret(graph, {"x": torch.ones(1, 2)})
    with pytest.raises(snell.Error, match="is 1, under its least value"):
        snell.interpret(graph, {"x": torch.ones(2, 1)})


@pytest.mark.parametrize("by_name", [False, True])
def test_inputs_keep_their_names_and_stay_apart_though_the_examples_are_one(by_name, tmp_path):
    def function(X, unused, inputIds):  # noqa: N803
        return X - inputIds[0]

    x = torch.ones(2)
    examples = {"inputIds": [x], "unused": None, "X": x} if by_name else (x, None, [x])
    snell.export(function, examples, tmp_path / "a")
    results = snell.interpret(snell.Graph.load(tmp_path / "a"), {"X": x, "inputIds_0": x * 3})
    assert torch.from_dlpack(results["output"]).tolist() == [-2, -2]


def test_a_condition_that_always_holds_does_not_stop_an_export(tmp_path):
    def function(q, k):
        return q @ k.mT

    shapes = [{2: Dim("length", min=2, max=4096)}] * 2
    snell.export(function, randn(2, 4, 16, 5, 8).unbind(), tmp_path / "a", dynamic_shapes=shapes)
    q, k = randn(2, 4, 16, 9, 8)
    torch.testing.assert_close(run(load(tmp_path / "a"), q=q, k=k)["output"], function(q, k))


def test_what_cannot_be_exported_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(snell.Error, match="cannot export aten.linalg_matrix_exp"):
        snell.export(lambda x: x.matrix_exp(), [randn(3, 3)], tmp_path / "a")
    with pytest.raises(snell.Error, match="holds only where"):
        shapes = [{0: Dim.AUTO}]
        snell.export(lambda x: x.view(-1, 3) + 1, [randn(6)], tmp_path / "b", dynamic_shapes=shapes)
    assert not list(tmp_path.iterdir())


def test_a_trainer_follows_pytorchs_adamw():
    x, w = randn(32, 4), randn(3, 4).requires_grad_()
    graph, state = snell.Graph(), snell.TrainingState(snell.Device(DEVICE))
    trainer = snell.Trainer(graph, state)
    y = snell.linear(graph.input("x", [32, 4]), trainer.parameter("w", w.detach()))
    trainer.adamw(snell.grad(snell.sum(y * y), trainer.parameters()), 0.1, beta1=0.5)
    step = snell.compile(graph, device=state.device)
    optimizer = torch.optim.AdamW([w], 0.1, (0.5, 0.999))
    for _ in range(5):
        step.run({"x": x})
        (w.grad,) = torch.autograd.grad((x @ w.T).square().sum(), w)
        optimizer.step()
    torch.testing.assert_close(torch.from_dlpack(state.buffers()["w"]), w.detach())
    with pytest.raises(snell.OutOfMemory, match="limit is 1 bytes"):
        snell.compile(graph, device=state.device, memory_limit=1)
