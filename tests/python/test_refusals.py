"""Data that eager PyTorch refuses is refused, and a refused call spoils nothing.

On a GPU a refusal ends the CUDA context, so there each case runs this file as a program.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import snell
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    assert_same,
    check,
    interpreted,
    needs_cuda,
    quickly,
    randn,
    strictly,
    tensor,
)

pytestmark = pytest.mark.filterwarnings("ignore:snell. PyTorch runs")
needs_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="as in eager, it would end the CUDA context")


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), device=DEVICE).view(shape)


def asserting(i, *message):
    torch._assert_async((i > 0).all(), *message)
    return i + 1


GOOD = [1, 2]
#: Each takes a list of two integers. It accepts GOOD, and refuses the lists beside it.
REFUSED_EVERYWHERE = {
    "index_add": (lambda i: ramp(2, 5).index_add(-1, i, ramp(2, 2), alpha=2), [0, -1], [0, 5]),
    "index_select": (lambda i: ramp(5).index_select(0, i), [0, -1], [0, 5]),
    "index_copy": (lambda i: ramp(5).index_copy(0, i, ramp(2)), [0, -1]),
    "gather": (lambda i: ramp(5).gather(0, i), [0, -1]),
    "scatter": (lambda i: ramp(5).scatter(0, i, 7.0), [0, -1]),
    "subscript": (lambda i: ramp(3, 3)[i - 2, i], [1, 3], [-2, 1]),
    "embedding": (lambda i: F.embedding(i, ramp(5, 2)), [0, 5], [0, -1]),
    "one_hot": (lambda i: F.one_hot(i, 5), [0, 5], [0, -1]),
    "nll_loss": (lambda i: F.nll_loss(ramp(2, 5), i), [0, -1], [0, 5]),
    "max_unpool": (lambda i: F.max_unpool1d(ramp(1, 2, 1), i.view(1, 2, 1), 3), [3, 0], [0, -1]),
    "repeat_interleave": (lambda i: ramp(2).repeat_interleave(i, output_size=3), [1, 1], [4, -1]),
    "binary_cross_entropy": (lambda i: F.binary_cross_entropy(ramp(2) / 4, i / 2), [1, 3]),
    "assertion": (lambda i: asserting(i, "needs positive numbers"), [0, 1]),
    "assertion with no message": (asserting, [0, 1]),
}
REFUSED_ON_THE_CPU = {
    "floor_divide": (lambda i: 7 // i, [0, 1]),
    "remainder": (lambda i: ramp(3, 1).long() % i, [0, 1]),
    "fmod": (lambda i: i.byte().fmod(i.byte()), [256, 1]),
    "div": (lambda i: i.div(i, rounding_mode="trunc"), [0, 1]),
    "bernoulli": (lambda i: torch.bernoulli(i - 1.0), [0, 1]),
    "multilabel": (lambda i: F.multilabel_margin_loss(ramp(2) / 4, 1 - i), [-1, 1], [1, 3]),
    "inverse": (lambda i: torch.linalg.inv(i.float().diag()), [0, 1]),
}
CASES = REFUSED_EVERYWHERE | REFUSED_ON_THE_CPU


@pytest.mark.parametrize("name", CASES)
def test_what_eager_refuses_is_refused(name):
    function, *bad = CASES[name]
    compiled = quickly(function)
    assert_same(compiled(tensor(GOOD)), function(tensor(GOOD)))
    for values in bad if DEVICE == "cpu" else []:
        for run in (function, compiled):
            with pytest.raises((RuntimeError, IndexError)):
                run(tensor(values))


@needs_cuda
def test_what_eager_refuses_on_a_gpu_asserts_on_the_device():
    def outcome(name):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, __file__, name]
        run = subprocess.run(command, capture_output=True, text=True, env=environment)
        return run.stdout.split(), "device-side assert" in run.stderr

    with ThreadPoolExecutor(8) as pool:
        outcomes = dict(zip(REFUSED_EVERYWHERE, pool.map(outcome, REFUSED_EVERYWHERE), strict=True))
    assert outcomes == dict.fromkeys(REFUSED_EVERYWHERE, (["good"], True))


@needs_cuda
def test_a_gpu_divides_by_zero_as_quietly_as_in_eager():
    quotients, rests = strictly(lambda i: (7 // i, 7 % i))(tensor([0, 2]))
    assert (quotients[1].item(), rests[1].item()) == (3, 1)
    assert len(snell.reports()[-1].kernels) == 1


@needs_cpu
def test_a_refusal_names_its_cause_and_leaves_the_inputs_as_they_were():
    def step(total, cache, table, ids, divisor):
        torch._assert_async(divisor < 9, "the divisor is too large")
        rows = F.embedding(ids // divisor, table)
        total.add_(rows)
        cache.index_copy_(0, ids // 8, rows)
        return cache.sum(0)

    compiled, table = strictly(step), randn(5, 4)
    ours, theirs = ([torch.ones(1, 4), torch.ones(512, 4)] for _ in range(2))
    for ids, divisor, error, cause in [
        (5, 1, IndexError, "index out of range"),
        (4, 0, RuntimeError, "integer division by zero"),
        (4, 9, RuntimeError, "the divisor is too large"),
    ]:
        with pytest.raises(error, match=cause):
            compiled(*ours, table, tensor([ids]), tensor(divisor))
        assert_same(ours, theirs)
    inputs = table, tensor([8]), tensor(2)
    assert_same(compiled(*ours, *inputs), step(*theirs, *inputs))
    assert_same(ours, theirs)
    assert snell.reports()[-1].scratch_bytes < ours[1].nbytes / 4


@needs_cpu
@pytest.mark.parametrize("mode", ["trunc", "floor"])
def test_a_division_by_zero_names_the_op(mode):
    with pytest.raises(RuntimeError, match=r"\bdiv: integer division by zero"):
        interpreted(lambda i: i.div(i, rounding_mode=mode))(tensor([0, 1]))


OVERFLOWING = {
    "masked_fill": lambda x: x.half().masked_fill(x > 1, -1e9),
    "full": lambda x: torch.full((2,), 300, dtype=torch.uint8, device=x.device) + x,
    "fill that would round down": lambda x: x.half().fill_(65510.0),
    "clamp": lambda x: x.clamp(max=1e39),
    "alpha": lambda x: x.char().add(x.char(), alpha=200),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_number_that_overflows_is_refused(name, tmp_path):
    function = OVERFLOWING[name]
    for run in (function, quickly(function), lambda x: snell.export(function, [x], tmp_path / "a")):
        with pytest.raises(RuntimeError, match="overflow"):
            run(ramp(2))


@needs_cpu
def test_a_number_out_of_range_that_eager_takes_is_compiled():
    def function(x):
        bounded = x.byte().clamp(min=-3), F.hardtanh(x.char(), -200, 200)
        return *bounded, torch.where(x > 1, x.half(), -1e9), torch.full_like(x.byte(), -3)

    assert_same(interpreted(function)(ramp(2)), function(ramp(2)))


def test_a_divisor_that_cannot_be_zero_costs_no_check():
    check(lambda i: i // 3 + i % i.clamp(min=1), tensor([0, -4, 7]))
    report = snell.reports()[-1]
    assert (len(report.kernels), report.scratch_bytes) == (1, 0)


def test_a_size_is_refused_as_a_negative_power_of_integers():
    def function(i, x):
        return i ** (x.size(0) - 4)

    compiled = interpreted(function, dynamic=True)
    assert compiled(torch.tensor([2, 3]), torch.ones(6)).tolist() == [4, 9]
    with pytest.raises(RuntimeError, match="negative"):
        compiled(torch.tensor([2, 3]), torch.ones(3))


def test_a_misspelt_mode_is_refused():
    with pytest.raises(RuntimeError, match="no mode 'max-autotun'; .* max-autotune"):
        torch.compile(lambda x: x + 1, backend="snell", mode="max-autotun")(randn(2))


if __name__ == "__main__":
    function, bad, *_ = CASES[sys.argv[1]]
    compiled = torch.compile(function, backend="snell")
    for word, values in (("good", GOOD), ("bad", bad)):
        compiled(tensor(values))
        torch.cuda.synchronize()
        print(word, flush=True)
