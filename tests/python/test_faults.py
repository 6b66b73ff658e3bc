"""What breaks under other compilers for PyTorch. Each must behave as in eager."""

import warnings

import pytest
import snell
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same, check, copies, needs_cuda, randn, strictly, tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

LAYOUTS = {
    "transposed": lambda: randn(2, 6, 8, 4).transpose(1, 3),
    "sliced": lambda: randn(2, 9, 8, 20)[:, 1::2, :, 3:15:2],
    "expanded": lambda: randn(2, 1, 8, 1).expand(2, 4, 8, 6),
    "channels last": lambda: randn(2, 4, 8, 6).contiguous(memory_format=torch.channels_last),
    "windows": lambda: randn(2, 4, 13).unfold(2, 6, 1),
    "offset": lambda: randn(3, 4, 8, 6)[1:],
    "unaligned": lambda: randn(385)[1:].view(2, 4, 8, 6),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_eagers_values_and_strides(layout, dynamic):
    def function(x):
        return x * 2 + 1, x.sum(2), x.contiguous() - 1

    x = LAYOUTS[layout]()
    assert_same(strictly(function, dynamic=dynamic)(x), function(x))


def test_an_address_may_lose_its_alignment_after_compiling():
    def function(a, b):
        b.mul_(2)
        return a @ a.T

    memory = torch.randint(-3, 4, (2, 64 * 64 + 8), device=DEVICE).half()
    expected = memory.clone()
    compiled = strictly(function)
    for start in (0, 1, 8, 3):
        ours, theirs = (x[:, start : start + 64 * 64].view(2, 64, 64) for x in (memory, expected))
        assert_same(compiled(*ours), function(*theirs))
        assert_same(memory, expected)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "channels last", "unaligned"])
def test_a_change_to_an_input_reaches_its_memory_and_no_further(layout):
    def function(x):
        before = x.sum(0)
        x.mul_(2).add_(1)
        return before, x - 3

    ours = LAYOUTS[layout]()
    torch.manual_seed(0)
    theirs = LAYOUTS[layout]()
    version = ours._version
    assert_same(strictly(function)(ours), function(theirs))
    assert_same(*(x if x._base is None else x._base for x in (ours, theirs)))
    assert ours._version > version


def test_inputs_may_trade_their_values():
    def function(a, b):
        kept = a.clone()
        a.copy_(b.T)
        b.copy_(kept.T)

    ours = randn(33, 33), randn(33, 33)
    theirs = copies(ours)
    strictly(function)(*ours)
    function(*theirs)
    assert_same(ours, theirs)


def test_a_cache_is_updated_without_a_copy_of_it():
    def step(cache, position, row):
        cache.index_copy_(0, position, row)
        return cache.sum(0)

    ours, theirs = torch.zeros(2, 4096, 32, device=DEVICE)
    compiled = strictly(step)
    for position in (0, 1, 4095):
        inputs = tensor([position]), randn(1, 32)
        assert_same(compiled(ours, *inputs), step(theirs, *inputs))
    assert_same(ours, theirs)
    assert snell.reports()[-1].scratch_bytes < ours.nbytes / 4


def test_filling_rows_one_by_one_writes_each_once():
    def fill(row):
        rows = row.new_zeros(24, 4096)
        for i in range(24):
            rows[i] = row
        return rows

    check(fill, randn(4096))
    report = snell.reports()[-1]
    assert len(report.kernels) < 5
    assert report.scratch_bytes < 24 * 4096


def bump_and_read(a, b):
    a.add_(1)
    return a * b


PAIRS = {
    "same": lambda x: (x[:8],) * 2,
    "shifted": lambda x: (x[:8], x[3:11]),
    "shifted back": lambda x: (x[5:13], x[:8]),
    "apart": lambda x: (x[:8], x[8:]),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_overlapping_inputs_have_eagers_effects(pair):
    ours = randn(16)
    theirs = ours.clone()
    assert_same(strictly(bump_and_read)(*PAIRS[pair](ours)), bump_and_read(*PAIRS[pair](theirs)))
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("first", "then"), [("apart", "shifted"), ("shifted", "apart"), ("shifted", "shifted back")]
)
def test_inputs_may_overlap_otherwise_than_in_the_first_call(first, then):
    compiled = strictly(bump_and_read)
    compiled(*PAIRS[first](randn(16)))
    ours = randn(16)
    theirs = ours.clone()
    with pytest.warns(UserWarning, match="overlap"):
        assert_same(compiled(*PAIRS[then](ours)), bump_and_read(*PAIRS[then](theirs)))
    assert_same(ours, theirs)


def test_overlapping_inputs_may_move_together():
    compiled, rows = strictly(bump_and_read), torch.zeros(2, 4, device=DEVICE)
    compiled(rows[0], rows[0][:1])
    with pytest.warns(UserWarning, match="overlap"):
        compiled(rows[1], rows[1][:1])
    assert_same(rows, torch.ones_like(rows))


def test_outputs_alias_as_in_eager():
    def function(x):
        y = x + 1
        return x, x[1:].T, x.clone(), y, y.view(-1), x + 1

    def sharing(x, results):
        storages = [each.untyped_storage().data_ptr() for each in (x, *results)]
        return [(storages.index(s), r.storage_offset()) for s, r in zip(storages[1:], results)]  # noqa: B905

    x = randn(4, 6)
    assert sharing(x, check(function, x)(x)) == sharing(x, function(x))


def test_a_result_outlives_the_next_call():
    compiled = torch.compile(lambda x: x.softmax(0), backend="snell", mode="reduce-overhead")
    inputs = [randn(5000) for _ in range(4)]
    assert_same([compiled(x) for x in inputs], [x.softmax(0) for x in inputs])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (1, 3), ()])
def test_empty_single_and_scalar_tensors(shape):
    def function(x):
        return x + 1, x.sum(), x.sum(-1), x.mean(), x.softmax(-1), x.unsqueeze(0) * x

    check(function, randn(*shape))


def test_a_product_over_nothing_is_zero():
    check(lambda a, b: a @ b, randn(3, 0), randn(0, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wholly_masked_row_is_zeros_from_attention_and_nan_from_softmax(dtype):
    def function(q, k, v, mask):
        plain = (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v, mask), plain

    q, k, v = randn(3, 1, 2, 16, 64, dtype=dtype) / 4
    mask = torch.ones(16, 16, dtype=torch.bool, device=DEVICE).tril(-1)
    # For cuDNN, PyTorch 2.11 masks with a finite number, and eager does not give zeros either.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        fused, plain = strictly(function)(q, k, v, mask)
    assert (fused[:, :, 0] == 0).all() and plain[:, :, 0].isnan().all()
    expected = function(q.cpu().double(), k.cpu().double(), v.cpu().double(), mask.cpu())
    for actual, exact in zip((fused, plain), expected, strict=True):
        torch.testing.assert_close(actual.cpu().double(), exact, equal_nan=True, atol=2e-3, rtol=0)


def test_wide_integers_and_doubles_are_never_narrowed():
    def function(n, x):
        whole = n + 1, n * 3, n // 7, n % 1000003, n.sum(), n.max(), n == 2**53 + 1, n + (2**60 + 1)
        return *whole, x + 1e-12, x * (1 + 2**-40), (x - 1).sum()

    n = tensor([2**53 + 1, 2**53, -(2**61) - 1, 2**60 + 12345])
    check(function, n, tensor([1 + 2**-50, 1 - 2**-45], dtype=torch.float64), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
def test_division_rounds_down_below_zero(dtype):
    def function(a, b):
        return a // b, a % b, a // -3, a % -3, a.fmod(b), a.div(b, rounding_mode="trunc")

    a, b = tensor([[7], [-7], [6], [-6], [0]], dtype=dtype), tensor([2, -2, 3], dtype=dtype)
    check(function, a, b, rtol=0, atol=0)


def test_halves_do_not_overflow_on_the_way():
    def function(x, w):
        norms = F.layer_norm(x, [1024]), F.rms_norm(x, [1024]), x.norm(dim=-1), x.std(-1)
        return *norms, x.mean(-1), x.softmax(-1), torch.cat([x, -x], -1).sum(-1), x @ w

    x = (torch.randint(300, 900, (4, 1024), device=DEVICE)).half()
    w = torch.cat([torch.ones(512, 8), -torch.ones(512, 8)]).to(x)
    expected = [each.half() for each in function(x.double(), w.double())]
    assert all(each.isfinite().all() for each in expected)
    assert_same(list(strictly(function)(x, w)), expected, rtol=2e-3, atol=2e-3)


def test_a_new_length_compiles_nothing():
    def function(x, w):
        q = (x @ w).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)[:, 1:] + torch.arange(x.size(1) - 1).to(x)[:, None]

    compiled, w = strictly(function), randn(16, 16) / 4
    before = len(snell.reports())
    for length in (5, 9, 3, 64, 131, 17):
        x = randn(2, length, 16)
        assert_same(compiled(x, w), function(x, w), rtol=1e-4, atol=1e-4)
    # PyTorch takes the first length for a constant.
    assert len(snell.reports()) - before == 2


def two_layers(x, w):
    return (x @ w).relu() @ w


@needs_cuda
def test_a_call_is_ordered_on_the_callers_stream():
    x, w, fresh = randn(256, 256), randn(256, 256) / 16, randn(256, 256)
    compiled = check(two_layers, x, w, rtol=1e-4, atol=1e-4)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        x.copy_(fresh)
        result = compiled(x, w).clone()
        assert not stream.query(), "the call waited for the stream"
    torch.cuda.synchronize()
    assert_same(result, two_layers(fresh, w), rtol=1e-4, atol=1e-4)


@needs_cuda
def test_a_call_can_be_captured_in_a_cuda_graph():
    def function(table, ids, w, calls):
        calls.add_(1)
        return two_layers(F.embedding(ids, table), w)

    table, ids, w, calls = randn(50, 64), tensor([3, 1, 4]), randn(64, 64) / 8, tensor(0)
    compiled = strictly(function)
    compiled(table, ids, w, calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(table, ids, w, calls)
    for _ in range(2):
        ids.add_(7)
        graph.replay()
        assert_same(result, two_layers(table[ids], w), rtol=1e-4, atol=1e-4)
    assert calls == 3


@torch.no_grad()
def test_weights_may_change_after_compiling():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).to(DEVICE)
    x = randn(3, 8)
    compiled = check(model, x)
    changes = [
        lambda: model[0].weight.mul_(-2),
        lambda: setattr(model[0].bias, "data", randn(8)),
        lambda: setattr(model[1], "weight", torch.nn.Parameter(randn(8))),
        lambda: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}),
    ]
    for change in changes:
        change()
        assert_same(compiled(x), model(x))


@torch.library.custom_op("tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


reverse.register_fake(torch.empty_like)


def test_an_op_that_snell_lacks_runs_in_pytorch_with_one_warning():
    def function(x):
        return reverse(reverse(x.sin()) * x).cos()

    compiled = torch.compile(function, backend="snell")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (randn(5), randn(5), randn(7)):
            assert_same(compiled(x), function(x))
    (message,) = [str(each.message) for each in caught if "snell" in str(each.message)]
    assert "tests.reverse" in message
    report = snell.reports()[-1]
    assert report.fallbacks == ["tests.reverse.default"]
    assert len(report.kernels) == 3
    assert "Left to PyTorch: tests.reverse.default" in str(report)


def test_an_op_that_snell_lacks_is_an_error_with_fallback_off():
    with pytest.raises(RuntimeError, match="cannot compile tests.reverse.default"):
        strictly(lambda x: reverse(x) + 1)(randn(5))


def test_a_product_may_need_a_tensor_only_to_know_where_its_sum_ends():
    def masked_product(weights, values, lengths):
        seen = torch.arange(256, device=DEVICE) < lengths[:, None, None]
        return torch.where(seen, weights.exp(), 0) @ values

    inputs = randn(4, 64, 256), randn(4, 256, 128), tensor([1, 5, 100, 256])
    assert_same(strictly(masked_product)(*inputs), masked_product(*inputs), rtol=1e-4, atol=1e-3)
