"""PyTorch's fused attention ops against their definition.

Tracing needs only an op's shapes, so those for CUDA are compiled on the CPU as well.
"""

import math

import pytest
import snell.aten
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same, needs_cuda, randn, strictly
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten


@pytest.fixture
def lowered_ops(monkeypatch):
    ops, lower = set(), snell.aten.lower
    monkeypatch.setattr(snell.aten, "lower", lambda op, *rest: ops.add(op) or lower(op, *rest))
    return ops


def flash(q, k, v, bias, causal, scale):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]


def efficient(q, k, v, bias, causal, scale):
    op = aten._scaled_dot_product_efficient_attention
    output, total = op(q, k, v, bias, True, 0.0, causal, scale=scale)[:2]
    return output, total[..., : q.size(2)]


def cudnn(q, k, v, bias, causal, scale):
    op = aten._scaled_dot_product_cudnn_attention
    output, total = op(q, k, v, bias, True, 0.0, causal, scale=scale)[:2]
    return output, total.flatten(2)


def flash_for_cpu(q, k, v, bias, causal, scale):
    op = aten._scaled_dot_product_flash_attention_for_cpu
    return op(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def definition(op, q, k, v, bias, causal, scale):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (scale or 1 / math.sqrt(q.size(-1))) + (0 if bias is None else bias)
    if causal:
        diagonal = k.size(2) - q.size(2) if op is flash else 0
        scores = scores.masked_fill(torch.ones_like(scores).tril(diagonal) == 0, -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


#: The op, the keys' heads and length, a bias, whether it is causal, and the scale.
CASES = [
    (flash, 2, 48, False, True, None),
    (flash, 4, 24, False, True, 0.2),
    (efficient, 4, 48, True, False, 0.2),
    (efficient, 4, 48, False, True, None),
    (cudnn, 4, 48, True, False, None),
    (cudnn, 2, 24, False, True, 0.2),
    (flash_for_cpu, 2, 48, True, False, None),
    (flash_for_cpu, 4, 48, False, True, 0.2),
]


def compare(run, case, dtype, tolerance):
    op, heads, keys, has_bias, causal, scale = case
    shapes = [(24, 4), (keys, heads), (keys, heads)]
    inputs = [randn(2, *shape, 64, dtype=dtype).transpose(1, 2) for shape in shapes]
    bias = randn(2, 4, 24, keys, dtype=dtype) if has_bias else None
    learnt = [x.requires_grad_() for x in inputs + ([bias] if op is efficient and has_bias else [])]
    grad = randn(2, 24, 4, 64, dtype=dtype).transpose(1, 2)

    def results(output, total):
        gradients = torch.autograd.grad(output, learnt, grad.to(output))
        return [x.double() for x in (output, total, *gradients)]

    wide = [x if x is None else x.double() for x in (*inputs, bias)]
    expected = results(*definition(op, *wide, causal, scale))
    actual = results(*run(*inputs, bias, causal, scale))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_output_log_sum_exp_and_gradients(case):
    dtype, tolerance = (torch.float32, 1e-4) if DEVICE == "cpu" else (torch.float16, 1e-2)
    compare(strictly(case[0]), case, dtype, tolerance)


@needs_cuda
@pytest.mark.parametrize("case", CASES[:6], ids=lambda case: case[0].__name__)
def test_the_definition_is_that_of_pytorchs_kernels(case):
    compare(case[0], case, torch.float16, 1e-2)


def test_the_padded_log_sum_exp_takes_a_symbolic_length():
    compiled = strictly(efficient, dynamic=True)
    for length in (24, 40):
        inputs = *randn(3, 2, 3, length, 8), None, False, None
        torch.testing.assert_close(compiled(*inputs), definition(efficient, *inputs))


def test_dropout_is_refused_by_name():
    def function(q):
        return aten._scaled_dot_product_efficient_attention(q, q, q, None, False, 0.1)[0]

    with pytest.raises(RuntimeError, match="efficient_attention.*it has dropout"):
        strictly(function)(randn(1, 2, 8, 8))


#: The shapes of the query, the key, the value and a mask, and more arguments.
UNFUSED = {
    "grouped": ([2, 4, 24, 16], [2, 2, 40, 16], [2, 2, 40, 8], [2, 1, 24, 1], {"enable_gqa": True}),
    "two axes": ([24, 6], [40, 6], [40, 6], None, {"is_causal": True, "scale": 0.3}),
    "broadcast": ([3, 1, 2, 24, 8], [2, 1, 40, 8], [40, 8], [40], {}),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_attention_stays_in_one_piece_where_pytorch_has_no_kernel_for_it(name, lowered_ops):
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, **arguments)

    *shapes, arguments = UNFUSED[name]
    inputs = [shape and randn(*shape, requires_grad=True) for shape in shapes]
    learnt = [x for x in inputs if x is not None]
    with sdpa_kernel(SDPBackend.MATH):
        actual, expected = strictly(function)(*inputs), function(*inputs)
    assert_same(actual, expected)
    gradients = [torch.autograd.grad(y, learnt, expected.detach()) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert aten.bmm.default not in lowered_ops and aten.mm.default not in lowered_ops


@pytest.mark.parametrize("how", ["compile", "inference mode", "export"])
def test_that_holds_inside_pytorchs_own_modules(how, lowered_ops, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0).to(DEVICE)
    x = randn(12, 2, 16)
    with sdpa_kernel(SDPBackend.MATH), torch.inference_mode(how == "inference mode"):
        if how == "export":
            snell.export(layer, [x], tmp_path / "layer.snell")
        else:
            assert_same(strictly(layer)(x), layer(x))
    assert aten._scaled_dot_product_efficient_attention.default in lowered_ops
    assert aten.bmm.default not in lowered_ops
