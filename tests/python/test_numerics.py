"""Where eager PyTorch has a finite and accurate answer, so has Snell."""

import pytest
import random_programs
import torch
import torch.nn.functional as F
from support import DEVICE, check, needs_cuda, randn, strictly

PLACES = ["cuda"] if DEVICE == "cuda" else ["cpu", "host-cuda"]


def guarded_norm(x):
    largest = x.abs().amax(-1, keepdim=True)
    return (x / largest).square().sum(-1, keepdim=True).sqrt() * largest


def noise(*shape, scale=1.0, offset=0.0):
    return lambda: torch.randn(shape) * scale + offset


def copies(value, *shape):
    return lambda: torch.full(shape, value)


HARD = {
    "moments of long columns": (lambda x: x.var(0) + x.mean(0), noise(10**7, 2, offset=100)),
    "moments of long rows": (lambda x: x.var(1), noise(2, 10**7, offset=1e5)),
    "mean of a long middle axis": (lambda x: x.mean(1), copies(0.1, 2, 10**7, 2)),
    "running sums of many rows": (lambda x: x.cumsum(0), copies(0.1, 5000, 4096)),
    "a long product": (torch.mm, copies(0.1, 4, 10**5), copies(0.3, 10**5, 32)),
    "norm of constant rows": (lambda x: F.layer_norm(x, [768]) + 1, copies(10000.1, 5, 768)),
    "batch norm far from zero": (
        lambda x, mean: F.batch_norm(x, mean, torch.ones_like(mean), training=True) + mean[0],
        noise(64, 4, 50, offset=1e5),
        copies(0.0, 4),
    ),
    "guarded norm": (guarded_norm, noise(5, 1031, scale=1e-25)),
    "guarded norm of huge rows": (guarded_norm, noise(5, 1031, scale=1e18)),
    "variance far from zero": (lambda x: x.var(), noise(10**5, offset=1e5)),
    "scaled operands": (
        lambda a, b, s: (a * s) @ (b * s),
        noise(7, 300, scale=1e20),
        noise(300, 5, scale=1e20),
        copies(1e-20),
    ),
    "a product that leaves the range": (
        lambda x: x.cumprod(0)[-1:],
        lambda: torch.tensor([1e-30, 1e-30, 1e30, 1e30]),
    ),
    "tiny deviation": (lambda x: x.std(1), noise(5, 300, scale=1e-25)),
    "subnormal exponentials": (lambda x: x.exp() * 1e30, noise(5, 300, scale=0.3, offset=-89)),
    "subnormal weights": (
        lambda p, v: p / p.sum(-1, keepdim=True) @ v,
        lambda: torch.rand(4, 300) * 1e-42,
        noise(300, 8),
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_data_is_no_harder_for_snell_than_for_eager(name):
    function, *makers = HARD[name]
    inputs = [make().to(DEVICE) for make in makers]
    exact = function(*(x.double() for x in inputs))
    results = [each(*(x.clone() for x in inputs)) for each in (strictly(function), function)]
    ours, eager = random_programs.relative_errors(results, [exact, exact])
    assert ours <= 4 * eager + 2e-5


def test_the_deviation_of_equal_elements_has_no_gradient():
    x = torch.full((7, 300), 0.1, device=DEVICE, requires_grad=True)
    deviation = strictly(lambda x: x.std(1))(x)
    assert not deviation.any()
    assert not torch.autograd.grad(deviation.sum(), x)[0].any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.half().float(),
        lambda x: x - x.bfloat16().float(),
        lambda x: x - x.bfloat16(),
        lambda x: x.half().view(2, 2).T.double().contiguous(),
        lambda x: torch.empty_like(x, dtype=torch.half).copy_(x).float(),
        lambda x: torch.cat([x.half(), x.half().flip(0).abs()]).clamp(min=1).float(),
        lambda x: x.half()[(x > 2).long() + 1].masked_fill(x < 1, 2).float(),
    ],
)
def test_a_written_round_trip_rounds(function):
    check(function, torch.tensor([1.0001, 70000.0, 1e-9, 3.14159], device=DEVICE), rtol=0, atol=0)


@pytest.mark.parametrize("centre", [torch.mean, torch.amax])
def test_equal_halves_cancel_against_their_stored_centre(centre):
    def function(x, scale):
        scaled = x * scale
        middle = centre(scaled, 1, keepdim=True)
        return scaled - middle, middle

    x = randn(30, 1).expand(30, 16).bfloat16().contiguous()
    check(function, x, torch.tensor(1.37, device=DEVICE).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 2), (2, 1), (3, 2)])
def test_an_infinite_weight_meets_no_padding(stride, dilation):
    x, weight = torch.rand(1, 2, 5, 5) + 1, torch.randn(2, 3, 3, 3)
    weight[1, 2, 0, 1] = torch.inf

    def function(x, weight):
        return F.conv_transpose2d(x, weight, stride=stride, dilation=dilation)

    expected = function(x.double(), weight.double()).float()
    assert not expected.isnan().any()
    torch.testing.assert_close(strictly(function)(x.to(DEVICE), weight.to(DEVICE)).cpu(), expected)


@needs_cuda
def test_a_convolution_follows_the_setting_of_cudnn_whenever_it_changes(monkeypatch):
    x, weight = randn(8, 64, 32, 32), randn(64, 64, 3, 3)
    exact, compiled = F.conv2d(x.double(), weight.double()), strictly(F.conv2d)
    for allowed in (True, False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        error = (compiled(x, weight) - exact).norm() / exact.norm()
        assert 1e-5 < error < 1e-3 if allowed else error < 2e-6


def test_an_infinite_weight_spoils_no_more_of_a_gradient_than_in_eager():
    x, weight = torch.rand(1, 2, 5, 5, device=DEVICE), torch.rand(3, 2, 3, 3, device=DEVICE)
    weight[1, 0, 0, 1] = torch.inf
    ours, eager = (
        torch.autograd.grad(each(x.requires_grad_(), weight).sum(), x)[0]
        for each in (strictly(lambda x, w: F.conv2d(x, w)), F.conv2d)
    )
    torch.testing.assert_close(ours[eager.isfinite()], eager[eager.isfinite()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_group_norm_far_from_zero_has_accurate_gradients(dtype):
    def gradients(function, *inputs):
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        return torch.autograd.grad(function(*leaves), leaves, inputs[3])

    def norm(x, weight, bias):
        return F.group_norm(x, 2, weight, bias)

    offset, bound = (100, 2e-5) if dtype == torch.float32 else (1, 1e-2)
    makers = [noise(3, 6, 50, 9, offset=offset), noise(6), noise(6), noise(3, 6, 50, 9, offset=1)]
    inputs = [make().to(DEVICE, dtype) for make in makers]
    exact = gradients(norm, *(x.double() for x in inputs))
    assert (
        max(random_programs.relative_errors(gradients(strictly(norm), *inputs), exact)) < 5 * bound
    )


@pytest.mark.skipif(DEVICE == "cuda", reason="there eager's squares overflow too")
def test_a_batch_norm_of_huge_strided_values_is_as_accurate_as_eager():
    def norm(x, weight, mean, variance):
        return F.batch_norm(x.mT, mean, variance, weight, None, True, 0.01)

    def results(function, x, weight, grad):
        x, weight = (each.detach().requires_grad_() for each in (x, weight))
        running = torch.zeros_like(weight), torch.ones_like(weight)
        y = function(x, weight, *running)
        of_x, of_weight = torch.autograd.grad(y, (x, weight), grad)
        return [y.detach().transpose(0, 1), of_x.permute(2, 0, 1), of_weight[None], *running]

    x = torch.randn(4, 50, 6) * torch.tensor([1, 1e19, 1e20, 1e33, 1, 0])
    x[3, 7, 4] = 1e30
    x[..., 5] = 2.0**100
    inputs = x, torch.randn(6), torch.randn(4, 6, 50)
    exact = results(norm, *(each.double() for each in inputs))
    for ours, expected in zip(results(strictly(norm), *inputs), exact, strict=True):
        # Channel by channel. Some running variances are past the range of f32.
        for a, b in zip(ours, expected, strict=True):
            assert a.equal(b.float()) or (a - b).norm() <= 2e-5 * b.norm()


@pytest.mark.parametrize("roundings", [-3, 3])
@pytest.mark.parametrize("scale", [1e8, 1e18])
def test_attention_has_a_gradient_if_huge_scores_come_out_with_other_bits(scale, roundings):
    def of_values(grad, q, k, v, output, log_sum_exp):
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(grad, q, k, v, output, log_sum_exp, 0.0, False)[2]

    grad, q, k, v = torch.randn(4, 1, 2, 12, 8, device=DEVICE)
    scores = (q * scale).double() @ k.double().mT / 8**0.5
    weights = scores.softmax(-1).float()
    log_sum_exp = (scores.logsumexp(-1) * (1 + roundings * 2**-23)).float()
    result = strictly(of_values)(grad, q * scale, k, v, weights @ v, log_sum_exp)
    torch.testing.assert_close(result, weights.mT @ grad)


@pytest.mark.skipif(DEVICE == "cuda", reason="these seeds are hard for the host model's schedules")
@pytest.mark.parametrize("seed", [50285, 50918])
def test_gradients_that_cancel_in_eager_cancel_in_snell(seed):
    assert random_programs.judge(seed, "host-cuda") == "right"


@pytest.mark.parametrize("where", PLACES)
def test_random_programs_are_as_accurate_as_eager(where):
    first = 100 * PLACES.index(where)
    verdicts = [random_programs.judge(seed, where) for seed in range(first, first + 20)]
    assert [each for each in verdicts if each not in ("right", "no answer")] == []
    assert verdicts.count("right") >= 10


def test_the_judge_of_random_programs_sees_a_small_error(monkeypatch):
    def slightly_off(program, inputs, where):
        return [x * 1.001 for x in program.results(program.function(), inputs)]

    monkeypatch.setattr(random_programs, "through_snell", slightly_off)
    verdicts = [random_programs.judge(seed, "cpu") for seed in range(20)]
    assert sum(each.startswith("seed") for each in verdicts) >= 10
