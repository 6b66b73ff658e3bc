"""Options, symbolic sizes, what is left to PyTorch, and gradients."""

import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import snell
import torch
import torch.nn.functional as F
from snell._torch import options
from support import DEVICE, assert_same, check, copies, needs_cuda, randn, strictly
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:snell. PyTorch runs")


@pytest.mark.parametrize("mode", sorted(torch._inductor.list_mode_options()))
def test_every_mode_is_accepted(mode, monkeypatch):
    monkeypatch.setattr(options, "MODES", dict.fromkeys(options.MODES, 0.01))
    x = randn(8)
    assert_same(torch.compile(lambda x: x * 2, backend="snell", mode=mode)(x), x * 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"serach_seconds": 1}, "no option 'serach_seconds'; its options are search_seconds"),
        ({"search_seconds": -1}, "search_seconds must be a number from 0 up, not -1"),
        ({"search_seconds": "30"}, "search_seconds must be a number"),
        ({"fallback": "no"}, "fallback must be True or False"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="snell", options=given)(randn(2))


def test_a_search_measures_kernels_and_leaves_the_inputs_alone():
    def function(total, table, ids):
        total.add_(F.embedding(ids, table).sum(0))

    ours = randn(64), randn(100, 64), torch.arange(37, device=DEVICE)
    theirs = copies(ours)
    given = {"search_seconds": 3, "libraries": False}
    torch.compile(function, backend="snell", dynamic=True, options=given)(*ours)
    function(*theirs)
    assert_same(ours, theirs)
    assert any(kernel.measured_seconds for kernel in snell.reports()[-1].kernels)


def test_reports_come_oldest_first_and_explain_themselves():
    before = len(snell.reports())
    check(lambda x: x.sin(), randn(4))
    check(lambda x, w: (x @ w).tanh() @ w, randn(64, 64), randn(64, 64) / 8, rtol=0, atol=1e-4)
    first, second = snell.reports()[before:]
    assert (len(first.kernels), first.fallbacks) == (1, []) and first.scratch_bytes < 1024
    assert "sin(" in str(first) and "tanh(" in str(second)
    assert second.kernels[0].schedule in str(second)


def test_importing_snell_does_not_import_pytorch():
    code = "import snell, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=snell.__path__[0] + "/..", check=True)


SYMBOLIC = {
    "halves": lambda x: x.view(-1, 2, x.size(1) // 2).sum(1),
    "joined": lambda x: torch.cat([x, x[:, 1:] * 2], 1).flatten().cumsum(0),
    "last": lambda x: x[-1] + x[:, -3:].sum(),
    "strided": lambda x: x[::2, 1::3] * 2,
    "as numbers": lambda x: x * x.size(0) + x.numel() % 5 - (x.size(0) - x.size(1)) // 3,
    "as floats": lambda x: x / math.sqrt(x.size(1)) + 1 / x.size(0),
    "rounded up": lambda x: x.new_ones(math.ceil(x.size(1) / 4)) * x.sum(),
    "irrational": lambda x: x.new_ones(int(x.size(1) ** 0.5)) * x.sum(),
    "as results": lambda x: ((y := x.repeat(2, 1) + 1), y.size(0) + 1, y.size(1) > 0),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes(name):
    compiled = strictly(SYMBOLIC[name], dynamic=True)
    before = len(snell.reports())
    for x in (randn(5, 12), randn(9, 20), randn(31, 8)):
        assert_same(compiled(x), SYMBOLIC[name](x), rtol=1e-5, atol=1e-4)
    assert len(snell.reports()) - before == 1


def test_layers_with_caches_of_one_length_share_their_kernels():
    def function(x, caches):
        for cache in caches:
            x = (x @ cache.T).softmax(-1) @ cache
        return x

    compiled, x = strictly(function), randn(2, 8)
    counts = []
    for lengths in ([5] * 4, [6] * 4, [9] * 4, [3, 4, 5, 6]):
        caches = [randn(length, 8) for length in lengths]
        assert_same(compiled(x, caches), function(x, caches))
        counts.append(len(snell.reports()[-1].kernels))
    assert counts[1] == counts[2] < counts[3]


def test_sizes_that_must_match_need_not_be_known_to():
    q, k, v = randn(3, 1, 2, 6, 8).unbind()
    v = v.clone()
    torch._dynamo.maybe_mark_dynamic(v, 2)
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), q, k, v, rtol=0, atol=1e-5)


def test_sizes_may_be_equal_only_as_products():
    def function(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    logits, labels = randn(4, 6, 7, requires_grad=True), torch.arange(24, device=DEVICE) % 7
    ours, theirs = (
        run(logits, labels.view(3, 8)) for run in (strictly(function, dynamic=True), function)
    )
    assert_same(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))


def test_an_integer_argument_may_change_and_be_negative():
    def function(x, count, shift):
        return x[:count] * shift + shift // 2

    compiled, x = strictly(function, dynamic=True), randn(20)
    before = len(snell.reports())
    for count, shift in ((3, 5), (7, -5), (19, 2**40)):
        assert_same(compiled(x, count, shift), function(x, count, shift))
    assert len(snell.reports()) - before == 1


def test_a_float_argument_may_change():
    def function(x, scale):
        return x * scale + 1

    compiled, x = strictly(function), randn(20)
    for scale in (0.5, 0.25, -3.0, 1e-3):
        assert_same(compiled(x, scale), function(x, scale))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_a_size_that_depends_on_data_becomes_a_symbol():
    def function(x):
        found = (x > 0).nonzero()
        return (found * 2).sum(0), found + found.size(0), x + x.amax().item()

    compiled = torch.compile(function, backend="snell", fullgraph=True)
    for x in (randn(4, 5), -randn(4, 5).abs(), randn(4, 5)):
        assert_same(compiled(x), function(x))
    assert snell.reports()[-1].fallbacks == ["aten.nonzero.default"]


def test_types_that_snell_lacks_are_left_to_pytorch():
    def function(x):
        return torch.view_as_real(torch.fft.fft(x.sin()) * 2).sum(-1)

    x = randn(3, 8)
    assert_same(torch.compile(function, backend="snell")(x), function(x))
    assert "aten.mul.Tensor" in snell.reports()[-1].fallbacks
    assert snell.reports()[-1].kernels


def test_an_op_in_pytorch_sees_an_input_before_it_changes():
    def function(a, b):
        a.copy_(torch.linalg.inv(b + 4 * torch.eye(3, device=DEVICE)) + a)
        b.copy_(torch.linalg.matrix_exp(a))
        return b.T.sum(0)

    ours = randn(3, 3), randn(3, 3)
    theirs = copies(ours)
    assert_same(torch.compile(function, backend="snell")(*ours), function(*theirs))
    assert_same(ours, theirs)


def test_constants_and_scalars_on_the_host_are_taken_in():
    def function(x, scale):
        return x * scale + torch.tensor([1.0, 2.0, 3.0]).to(DEVICE) - torch.tensor(4.0)

    check(function, randn(2, 3), torch.tensor(2.5))


@needs_cuda
def test_a_result_may_move_to_the_host():
    check(lambda x: (x.sin().cpu() + 1, x.cos()), randn(5))


def test_calls_from_several_threads_are_right():
    def function(x):
        return (x @ x.T).softmax(-1) @ x

    inputs = [randn(64, 32) / 4 for _ in range(32)]
    compiled = check(function, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compiled, inputs)), list(map(function, inputs)))


def test_a_forked_process_does_not_wait_for_its_parents_threads():
    x = torch.randn(512, 1024)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        compiled = torch.compile(lambda x: x * 2, backend="snell")
        assert torch.equal(compiled(x), x * 2)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(compiled(x)[-1, -1].item() != 2 * x[-1, -1].item()))
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(threads)


def test_inference_mode_and_autocast():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)).to(DEVICE)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        check(model, randn(8, 16), rtol=0, atol=2e-2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, 11)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.mix(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(F.gelu(x)).flatten(0, 1), ids.flatten())


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_come_from_the_same_compiler(dynamic):
    model = Block().to(DEVICE)
    compiled = strictly(model, dynamic=dynamic)
    before = len(snell.reports())
    for length in (7, 12) if dynamic else (7,):
        ids = torch.randint(0, 11, (3, length), device=DEVICE)
        ours, theirs = (
            (loss := run(ids), torch.autograd.grad(loss, model.parameters()))
            for run in (compiled, model)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    forward, backward = snell.reports()[before:]
    assert forward.kernels and backward.kernels


def saved_by(function, *inputs):
    """The shapes of what the forward pass leaves for the backward one, and the gradients."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        loss = function(*inputs)
    return shapes, torch.autograd.grad(loss, inputs)


def test_the_planner_decides_what_is_saved_for_the_gradient():
    def attention(q, k, v):
        return ((q @ k.T).softmax(-1) @ v).square().sum()

    inputs = [torch.randn(1024, 16, requires_grad=True) for _ in range(3)]
    eager_shapes, expected = saved_by(attention, *inputs)
    shapes, gradients = saved_by(torch.compile(attention, backend="snell"), *inputs)
    assert (1024, 1024) in eager_shapes
    assert shapes and (1024, 1024) not in shapes
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-3)


def test_training_moves_the_statistics_of_a_batch_norm():
    ours, theirs = (nn.BatchNorm1d(4).to(DEVICE) for _ in range(2))
    x = randn(16, 4)
    assert_same(strictly(ours)(x), theirs(x))
    assert_same(ours.state_dict(), theirs.state_dict())


def test_dropout_draws_anew_and_its_gradient_uses_the_same_mask():
    compiled = torch.compile(lambda x: F.dropout(x * 2, 0.5), backend="snell")
    x = torch.ones(1000, device=DEVICE, requires_grad=True)
    first, second = compiled(x), compiled(x)
    assert 400 < first.count_nonzero() < 600 and not torch.equal(first, second)
    assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())
