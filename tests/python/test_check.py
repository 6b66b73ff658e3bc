"""The option `check`, through `torch.compile` and `snell.compile`."""

import pytest
import snell
import torch
from support import DEVICE, assert_same, needs_cuda, randn

CHECKED = {"check": True, "fallback": False}

#: Stands in for the C++ compiler, and makes every kernel write 9 to its first result.
TAMPERING = """#!/bin/sh
for word; do [ "$last" = -xc++ ] && source=$word; last=$word; done
real=$(sed 's/snell_kernel/real_kernel/' "$source")
{ printf '%s\\n' "$real"; cat; } > "$source" <<'END'
extern "C" void snell_kernel(const Arguments* given, i64 first, i64 end) {
  real_kernel(given, first, end);
  *pointer<f32>(given->at[0]) = 9;
}
END
c++ "$@"
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="the fault is planted through the C++ compiler")
def test_a_wrong_kernel_is_named(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(TAMPERING)
    compiler.chmod(0o755)
    monkeypatch.setenv("SNELL_CXX", str(compiler))
    monkeypatch.setenv("SNELL_CACHE_DIR", str(tmp_path / "cache"))
    x = torch.ones(8)
    message = r"kernel [0-9a-f]{16} deviates from its terms: p0\[0\].* is 9, and should be 3 "
    with pytest.raises(snell.Error, match=message):
        torch.compile(lambda x: x * 3, backend="snell", options=CHECKED)(x)

    graph = snell.Graph()
    graph.output("y", graph.input("x", [8], snell.DType.F32) * 3)
    assert (
        torch.from_dlpack(snell.compile(graph, device=snell.Device("cpu")).run({"x": x})["y"])[0]
        == 9
    )
    with pytest.raises(snell.Error, match=message):
        snell.compile(graph, device=snell.Device("cpu"), check=True).run({"x": x})


def test_right_kernels_pass_forwards_and_backwards():
    def function(x, w):
        return torch.softmax(x @ w, -1).square().sum()

    inputs = randn(9, 40, requires_grad=True), randn(40, 30, requires_grad=True)
    compiled = torch.compile(function, backend="snell", options=CHECKED)
    assert_same(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, function)))


@needs_cuda
def test_it_waits_for_the_callers_stream_and_lets_a_graph_be_captured():
    compiled = torch.compile(lambda x: (x * x).sum(1), backend="snell", options=CHECKED)
    x = randn(512, 512)
    compiled(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        doubled = x * 2
        assert_same(compiled(doubled), (doubled * doubled).sum(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    graph.replay()
    assert_same(y, (x * x).sum(1))
