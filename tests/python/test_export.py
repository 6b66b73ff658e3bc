"""An exported model keeps its assertions, and never runs a branch that the model would not."""

import pytest
import snell
import torch
import torch.nn.functional as F
from support import DEVICE, randn, tensor
from torch.export import Dim


@pytest.fixture
def exported(tmp_path):
    def export(model, example, shapes=None):
        snell.export(model, [example], tmp_path / "model", dynamic_shapes=shapes and [shapes])
        graph = snell.Graph.load(tmp_path / "model")
        return lambda x: torch.from_dlpack(snell.interpret(graph, {"x": x})["output"]).to(DEVICE)

    return export


def needs_two(x):
    torch._check(x.size(0) >= 2)
    return x + 1


def changes_a_copy(x):
    y = x * 2
    y.T.contiguous().add_(1)
    return y


BRANCHES = {
    "same size": lambda x: x if x.is_same_size(x.sum(0, True)) else x * 2,
    "contiguous": lambda x: x if x.T.is_contiguous() else x * 2,
    "answer as a number": lambda x: x * torch.is_same_size(x, x[:1]),
    "copy": changes_a_copy,
    "greater": lambda x: x - x.mean(0) if x.size(0) > 1 else x,
    "equal": lambda x: x if x.shape[:1] == (1,) else x * 2,
    "truth": lambda x: x * 2 if x.size(0) - 1 else x,
    "count": lambda x: x * 2 if x.numel() > 3 else x,
    "squeeze": lambda x: x.squeeze().sum(0).sum() + x.squeeze().dim(),
    "check": needs_two,
    "fraction": lambda x: x * 2 if x.size(0) / 2 > 0.75 else x,
    "number": lambda x: x * (2 if x.size(0) > 1 else 3),
    "constant": lambda x: x * torch.tensor([2.0 if x.size(0) > 1 else 3.0] * 3, device=x.device),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_size_of_one_is_refused_if_the_model_treats_it_apart(name, exported):
    run, x = exported(BRANCHES[name], randn(4, 3), {0: Dim("batch", max=8)}), randn(2, 3)
    torch.testing.assert_close(run(x), BRANCHES[name](x))
    with pytest.raises(snell.Error, match=r"'x.size\(0\)' is 1, under its least value, 2"):
        run(randn(1, 3))


def test_a_size_of_one_runs_along_an_axis_that_no_branch_depends_on(exported):
    def function(x):
        mean = x.sum(0) / max(x.size(0) - 1, 1) if x.size(0) > 0 else x
        return mean.cumsum(0) if x.size(1) > 1 else -mean

    run, x = exported(function, randn(4, 3), [Dim("batch"), Dim("length")]), randn(1, 5)
    torch.testing.assert_close(run(x), function(x))
    with pytest.raises(snell.Error, match=r"'x.size\(1\)' is 1"):
        run(randn(5, 1))


def test_a_size_of_one_runs_if_its_branch_makes_no_difference(exported):
    def function(x):
        places = torch.arange(x.size(1), device=x.device)[None]
        if places.size(0) != x.size(0):
            places = places.expand(x.size(0), -1)
        return (x + places)[:, -1:] if x.size(1) > 1 else x + places

    run = exported(function, randn(4, 3), [Dim("batch"), Dim("length")])
    for x in (randn(1, 5), randn(5, 1), randn(1, 1)):
        torch.testing.assert_close(run(x), function(x))


def test_a_size_of_one_runs_if_a_question_about_it_makes_no_difference(exported):
    def function(x):
        last = x[:, -1]
        last = last if last.is_contiguous() else last.contiguous()
        return (x * x.dim()).T.contiguous().add_(last) if x.is_contiguous() else -x

    run, x = exported(function, randn(4, 3), [Dim("batch"), Dim("length")]), randn(1, 5)
    torch.testing.assert_close(run(x), function(x))


def test_an_answer_that_changes_for_only_some_other_sizes_is_not_missed(exported):
    def function(x):
        return x if x.is_same_size(x.new_empty(1, 7)) else x * 2

    run = exported(function, randn(4, 3), [Dim("batch"), Dim("length")])
    with pytest.raises(snell.Error, match="is 1, under its least value"):
        run(randn(1, 7))


def test_a_branch_that_only_a_size_of_one_reaches_is_not_missed(exported):
    def function(x):
        return -x if x.size(0) == 1 and x.size(1) > 6 else x * 2

    run = exported(function, randn(4, 3), [Dim("batch"), Dim("length")])
    with pytest.raises(snell.Error, match="is 1, under its least value"):
        run(randn(1, 7))


def test_a_branch_for_two_sizes_of_one_is_not_missed(exported):
    run = exported(lambda x: x * 2 if x.numel() > 1 else x, randn(4, 3), [Dim("a"), Dim("b")])
    with pytest.raises(snell.Error, match="is 1, under its least value"):
        run(randn(1, 1))


def with_message(x):
    torch._assert_async((x > 0).all(), "x must be positive")
    return x + 1


def without_message(x):
    torch._assert_async((x > 0).all())
    return x + 1


def on_a_number(x):
    torch._check(x.min().item() * 2 > x.size(0) - 2)
    return x + 1


ASSERTIONS = {
    "x must be positive": with_message,
    "an assertion on a tensor has failed": without_message,
    "Runtime assertion failed": on_a_number,
    "integer division by zero": lambda x: 7 // x,
    "index out of range": lambda x: F.one_hot(x - 1, 2),
}


@pytest.mark.parametrize("message", ASSERTIONS)
def test_an_assertion_is_checked(message, exported):
    function, x = ASSERTIONS[message], tensor([1, 2])
    run = exported(function, x)
    torch.testing.assert_close(run(x), function(x))
    with pytest.raises(snell.Error, match=message):
        run(x - 1)


def test_a_failed_assertion_leaves_the_state_as_it_was(tmp_path):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, device=DEVICE))

        def forward(self, x):
            torch._assert_async(x.isfinite().all(), "x must be finite")
            return self.total.add_(x) * 1

    snell.export(Total(), [randn(2)], tmp_path / "total")
    device = snell.Device(DEVICE)
    program = snell.compile(snell.Graph.load(tmp_path / "total", device), device=device)
    program.run({"x": tensor([1.0, 2.0])})
    with pytest.raises(snell.Error, match="run: x must be finite"):
        program.run({"x": tensor([1.0, torch.nan])})
    assert torch.from_dlpack(program.run({"x": tensor([1.0, 2.0])})["output"]).tolist() == [2, 4]
