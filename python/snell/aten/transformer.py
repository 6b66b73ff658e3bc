"""The ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call for inference."""

import math

import torch

from snell import _core as s
from snell._core import Tensor
from snell.aten.table import Size, assume, lowers, widen

aten = torch.ops.aten
#: The `mask_type` of a mask that is [batch, keys]. The others broadcast to the scores as they are.
PADDING = 1


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = weight.size(0)
    return s.linear(x, assume(weight, [rows, x.size(-1)]), assume(bias, [rows]))


def _heads(
    inputs: tuple[Tensor, Tensor, Tensor], count: Size, weight: Tensor, bias: Tensor
) -> list[Tensor]:
    """Queries, keys and values as [batch, heads, length, head size].

    Equal nodes are merged, so self-attention is left with one product for all three.
    """
    shape = inputs[0].shape
    split = [3, count, weight.size(0) // 3 // count]
    packed = [s.unflatten(_linear(assume(x, shape), weight, bias), -1, split) for x in inputs]
    return [s.transpose(s.select(x, 2, part), 1, 2) for part, x in enumerate(packed)]


def _visible(mask: Tensor | None, mask_type: int | None, q: Tensor) -> Tensor | None:
    """These ops hide a key wherever the mask is not zero, even if it holds floats."""
    if mask is None:
        return None
    if mask_type == PADDING and mask.dim() == 2:
        mask = s.unsqueeze(s.unsqueeze(mask, 1), 1)
    scores = [*q.shape[:-1], q.size(-2)][-mask.dim() :]
    shape = [1 if own == 1 else size for own, size in zip(mask.shape, scores, strict=True)]
    return assume(mask, shape) == 0


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """[batch, length, width]. As in eager, a query that sees no key gets NaN."""
    mixed = s.scaled_dot_product_attention(q, k, v, visible)
    if visible is not None:
        mixed = s.where(s.any(visible, -1, True), mixed, math.nan)
    return s.flatten(s.transpose(mixed, 1, 2), 2)


@lowers(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: Size,
    heads: Size,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = _heads((query, key, value), heads, in_weight, in_bias)
    visible = _visible(mask, mask_type, q)
    output = _linear(_attend(q, k, v, visible), out_weight, out_bias)
    if not need_weights:
        return output, None
    products = s.matmul(widen(q), widen(s.transpose(k, -1, -2)))
    scores = products * s.rsqrt(s.full(q.graph, [], q.size(-1), products.dtype))
    weights = s.softmax(scores if visible is None else s.where(visible, scores, -math.inf), -1)
    return output, s.mean(weights, 1) if average_weights else weights


@lowers(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: Size,
    heads: Size,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attention(y: Tensor) -> Tensor:
        q, k, v = _heads((y, y, y), heads, in_weight, in_bias)
        return _linear(_attend(q, k, v, _visible(mask, mask_type, q)), out_weight, out_bias)

    def feed_forward(y: Tensor) -> Tensor:
        hidden = _linear(y, up_weight, up_bias)
        return _linear(s.gelu(hidden) if use_gelu else s.relu(hidden), down_weight, down_bias)

    def norm(y: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        last = [y.size(-1)]
        return s.layer_norm(y, last, assume(gain, last), assume(shift, last), eps)

    blocks = (attention, first_gain, first_shift), (feed_forward, second_gain, second_shift)
    for block, gain, shift in blocks:
        if norm_first:
            x = x + assume(block(norm(x, gain, shift)), x.shape)
        else:
            x = norm(x + assume(block(x), x.shape), gain, shift)
    return x
