"""A backward pass gets the forward pass's own draws and comparisons, however little is saved."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, quickly, randn, tensor
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:snell. PyTorch runs")


@torch.library.custom_op("tests::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)

#: Each gives a random factor for the elements of a tensor of ones.
DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "randint": lambda x: torch.randint_like(x, 1, 99),
    "exponential": lambda x: torch.empty_like(x).exponential_(),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "custom": noise,
}


@pytest.mark.parametrize("saving", [0.0, 0.3, "checkpoint"])
def test_a_random_op_is_drawn_once(saving):
    def scale(ones, *xs):
        return [x * draw(ones @ ones / len(ones)) for x, draw in zip(xs, DRAWS.values())]  # noqa: B905

    def checkpointed(*inputs):
        return checkpoint(scale, *inputs, use_reentrant=False)

    ones, *xs = (torch.ones(16, 16, device=DEVICE) for _ in range(1 + len(DRAWS)))
    xs = [x.requires_grad_() for x in xs]
    with config.patch(activation_memory_budget=1.0 if saving == "checkpoint" else saving):
        ys = quickly(checkpointed if saving == "checkpoint" else scale)(ones, *xs)
        gradients = torch.autograd.grad(ys, xs, [ones] * len(ys))
    drawn_again = [name for name, y, g in zip(DRAWS, ys, gradients, strict=True) if not y.equal(g)]
    assert not drawn_again


def test_equal_random_calls_are_separate_draws_and_follow_the_seed():
    def function(x, like):
        a, b = (like.clone().exponential_() for _ in range(2))
        c, d = (like.clone().uniform_() for _ in range(2))
        return x * (a - b) + c - d + torch.bernoulli(like.double() / 2)

    x, like = randn(8, requires_grad=True), torch.ones(8, device=DEVICE)

    def outcome(run):
        torch.manual_seed(1)
        y = run(x, like)
        return y, torch.autograd.grad(y.sum(), x), torch.rand(3, device=DEVICE)

    torch.testing.assert_close(outcome(quickly(function)), outcome(function))


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return saved


def inner(x):
    return x.sin() * 3 + x


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        (lambda x: inner(x).amax(1), 1.0),
        (lambda x: checkpoint(inner, x, use_reentrant=False).amin(1), 1.0),
        (lambda x: torch.linalg.vector_norm(inner(x), torch.inf, 1), 1.0),
        (lambda x: torch.maximum(inner(x), x), 0.0),
    ],
    ids=["amax", "checkpoint", "norm", "budget"],
)
def test_a_value_that_is_compared_with_a_saved_one_is_saved(function, budget):
    x = randn(8, 64, requires_grad=True)
    with config.patch(activation_memory_budget=budget):
        saved = saved_by(quickly(function), x)
    # With neither side saved, the backward graph computes both, and they agree.
    compares_with_saved = budget == 0 or any(each.shape != x.shape for each in saved)
    has_operand = any(each.shape == x.shape and torch.allclose(each, inner(x)) for each in saved)
    assert has_operand or not compares_with_saved


def test_the_winners_of_a_ranking_are_not_chosen_again():
    def function(x):
        return x.gather(1, inner(x).argmax(1, keepdim=True)), inner(x).topk(2).values

    with config.patch(activation_memory_budget=0.0):
        saved = saved_by(quickly(function), randn(8, 64, requires_grad=True))
    assert sorted(each.size(1) for each in saved if each.dtype == torch.int64) == [1, 2]


def test_what_only_enters_arithmetic_is_still_computed_again():
    x = randn(8, 64, requires_grad=True)
    with config.patch(activation_memory_budget=0.0):
        saved = saved_by(quickly(lambda x: inner(x).relu().softmax(1).amax(1)), x)
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]


def test_the_gradient_of_a_scattered_minimum_finds_its_elements():
    def function(a, b):
        product = b @ a
        gram = product.mT @ product * (side[:, None] < 1)
        spread = torch.where(side > 2, product - product.amax(0), 0).var(1)
        return gram.scatter_reduce(0, places, gram.sin(), "amin").sum() + spread.sum()

    side, places = torch.arange(2, device=DEVICE), tensor([[1, 1], [1, 1]])
    compiled = torch.compile(function, backend="snell")
    for _ in range(20):
        inputs = [randn(8, n, dtype=torch.float64, requires_grad=True) for n in (2, 8)]
        ours, theirs = (torch.autograd.grad(run(*inputs), inputs) for run in (compiled, function))
        torch.testing.assert_close(ours, theirs)
