"""Reports answer where a call's time goes, in the user's own terms."""

import gc
import inspect
import re
import weakref

import pytest
import snell
import torch
from support import DEVICE, randn, strictly
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.ReLU())
        self.register_buffer("calls", torch.zeros(3))

    def forward(self, x):
        y = self.layers(x)
        self.calls += y[:3, 0] < 2
        return y


def line_of(text):
    lines, first = inspect.getsourcelines(Net)
    return f"test_reports.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


def origins(kernel):
    return {(label.op, label.module, label.line) for label in kernel.labels}


PRODUCT = {("linear", "layers.0", line_of("y =")), ("relu", "layers.1", line_of("y ="))}


def test_kernels_are_measured_with_no_search_sorted_and_named():
    model = Net().to(DEVICE)
    compiled = strictly(model)
    with torch.no_grad():
        compiled(randn(256, 256))
    report = snell.reports()[-1]
    assert not any(kernel.measured_seconds for kernel in report.kernels)
    product, count = report.measure().slowest
    assert product.measured_seconds > count.measured_seconds > 0
    assert origins(product) == PRODUCT
    assert {label.line for label in count.labels} == {line_of("+=")}
    first_row = report.summary().splitlines()[1]
    assert "measured" in first_row and "linear, relu; in layers.0, layers.1; at test_" in first_row
    assert count.name in report.summary() and count.name not in report.summary(1)
    assert re.search(r"^By op: linear (\d+\.\d%), relu \1, ", report.summary(), re.MULTILINE)
    assert model.calls.tolist() == [1, 1, 1] and "no time" not in str(report)


def test_a_gradient_is_named_after_its_forward_op():
    strictly(lambda x: x.tanh())(randn(4, requires_grad=True)).sum().backward()
    ops = {label.op for kernel in snell.reports()[-1].kernels for label in kernel.labels}
    assert "tanh backward" in ops


def test_a_report_keeps_neither_inputs_nor_compiled_functions():
    x = randn(5)
    memory = weakref.ref(x.untyped_storage())
    strictly(lambda x: x.sin())(x)
    del x
    torch.compiler.reset()
    gc.collect()
    assert memory() is None
    assert snell.reports()[-1].measure().kernels[0].measured_seconds is None


def test_an_exported_graph_keeps_its_labels_and_says_what_a_search_left_out(tmp_path):
    snell.export(Net(), [torch.randn(256, 256)], tmp_path / "net.snell")
    device = snell.Device(DEVICE)
    graph = snell.Graph.load(tmp_path / "net.snell", device)
    report = snell.compile(graph, device=device, search_seconds=1e-6).report()
    assert PRODUCT in map(origins, report.kernels)
    assert "The search had no time for 2 of the kernels, which take 100.0%" in report.summary()


def test_a_summary_refuses_a_negative_length():
    with pytest.raises(ValueError, match="most must be 0 or more"):
        snell.Report().summary(-1)
