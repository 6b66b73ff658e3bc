"""PyTorch's fused attention ops and their gradients, as plain products and a softmax."""

import math
from dataclasses import dataclass

import torch

from snell import _core as s
from snell._core import DType, Tensor
from snell.aten.table import Unsupported, assume, context, lowers, widen

aten = torch.ops.aten
Results = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Attention:
    """Tensors are [batch, heads, length, head size]; keys and values may have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None

    def __post_init__(self) -> None:
        if self.dropout != 0:
            raise Unsupported("it has dropout")

    def output(self) -> Tensor:
        return s.scaled_dot_product_attention(
            self.query, self.key, self.value, self.bias, self.is_causal, self.scale
        )

    def log_sum_exp(self) -> Tensor:
        """[batch, heads, queries]. It is 0 for a query that sees no key."""
        total = s.logsumexp(self._scores(), -1)
        return total if self.bias is None else s.where(total == -math.inf, 0, total)

    def gradients(self, grad: Tensor, output: Tensor, log_sum_exp: Tensor) -> Results:
        """With respect to the query, the key, the value and the scores."""
        rows = assume(log_sum_exp, self.query.shape[:-1])
        weights = _weights(self._scores(), s.unsqueeze(rows, -1))
        expected = s.sum(widen(grad) * widen(output), -1, True)
        scores = weights * (_product(grad, _flip(self._shared(self.value))) - expected)
        rounded = s.to(scores, grad.dtype)
        return (
            _product(rounded, self._shared(self.key)) * self._scale(),
            self._gathered(_product(_flip(rounded), self.query), self.key) * self._scale(),
            self._gathered(_product(_flip(s.to(weights, grad.dtype)), grad), self.value),
            scores,
        )

    def _scale(self) -> Tensor | float:
        size = self.query.size(-1)
        if self.scale is not None:
            return self.scale
        if isinstance(size, int):
            return 1 / math.sqrt(size)
        return s.rsqrt(s.full(self.query.graph, [], size, widen(self.query).dtype))

    def _scores(self) -> Tensor:
        scores = _product(self.query, _flip(self._shared(self.key))) * self._scale()
        if self.is_causal:
            scores = s.where(_is_earlier(scores), scores, -math.inf)
        if self.bias is None:
            return scores
        if self.bias.dtype == DType.BOOL:
            return s.where(self.bias, scores, -math.inf)
        return scores + s.to(self.bias, scores.dtype)

    def _shared(self, x: Tensor) -> Tensor:
        """Keys or values with a head for each of the query's."""
        return s.repeat_interleave(x, self.query.size(1) // x.size(1), 1)

    def _gathered(self, grad: Tensor, x: Tensor) -> Tensor:
        """The gradient of `x`, from that of `_shared(x)`."""
        return s.sum(s.unflatten(grad, 1, [x.size(1), -1]), 2)


def _weights(scores: Tensor, log_sum_exp: Tensor) -> Tensor:
    """The softmax of scores that may differ in their last bits from the forward pass's.

    No weight exceeds 1. Where a rounding is 1/8 or more, the log-sum-exp is accurate only if it is
    the greatest score, whose weight those bits could also take to 0. So there a score within 16
    roundings of it has a weight of 1.
    """
    limits = torch.finfo(torch.float64 if scores.dtype == DType.F64 else torch.float32)
    rounding = s.abs(log_sum_exp) * limits.eps
    least = s.maximum(log_sum_exp - s.where(rounding < 1 / 8, 0, rounding * 16), limits.min)
    return s.exp(scores - s.maximum(scores, least))


def _is_earlier(scores: Tensor) -> Tensor:
    """As `scaled_dot_product_attention` spells its mask, so that the two share their maximum."""
    queries, keys = scores.shape[-2:]
    longest = max(size if isinstance(size, int) else size.max for size in (queries, keys))
    dtype = DType.I32 if longest < 2**31 else DType.I64
    limits = s.arange(scores.graph, 1, queries + 1, 1, dtype)
    return s.arange(scores.graph, 0, keys, 1, dtype) < s.unsqueeze(limits, 1)


def _flip(x: Tensor) -> Tensor:
    return s.transpose(x, -1, -2)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return s.matmul(widen(a), widen(b))


def _refuse_debug_mask(asked: bool) -> None:
    if asked:
        raise Unsupported("it returns a debug mask")


def _flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, is_causal: bool, scale: float | None
) -> Attention:
    """Unlike the others, this kernel lets the last query see the last key."""
    queries, keys = q.size(-2), k.size(-2)
    if not is_causal or queries == keys:
        return Attention(q, k, v, None, dropout, is_causal, scale)
    seen = s.tril(s.full(q.graph, [queries, keys], True), keys - queries)
    return Attention(q, k, v, seen, dropout, False, scale)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_for_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    is_causal: bool,
    bias: Tensor | None,
    scale: float | None,
) -> Results:
    attention = Attention(q, k, v, bias, dropout, is_causal, scale)
    return attention.output(), attention.log_sum_exp()


@lowers(aten._scaled_dot_product_flash_attention.default)
def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    is_causal: bool,
    debug_mask: bool,
    scale: float | None,
) -> Results:
    _refuse_debug_mask(debug_mask)
    attention = _flash(q, k, v, dropout, is_causal, scale)
    return attention.output(), attention.log_sum_exp(), *[None] * 7


@lowers(aten._scaled_dot_product_efficient_attention.default)
def efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_log_sum_exp: bool,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Results:
    attention = Attention(q, k, v, bias, dropout, is_causal, scale)
    if not with_log_sum_exp:
        return attention.output(), None, None, None
    padding = s.sym_max(context().shape(1)[-1] - q.size(-2), 0)
    return (
        attention.output(),
        s.pad(attention.log_sum_exp(), [0, padding], value=math.inf),
        None,
        None,
    )


@lowers(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_log_sum_exp: bool,
    dropout: float,
    is_causal: bool,
    debug_mask: bool,
    scale: float | None,
) -> Results:
    _refuse_debug_mask(debug_mask)
    attention = Attention(q, k, v, bias, dropout, is_causal, scale)
    return attention.output(), s.reshape(attention.log_sum_exp(), context().shape(1)), *[None] * 7


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def flash_for_cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    dropout: float,
    is_causal: bool,
    bias: Tensor | None,
    scale: float | None,
) -> Results:
    attention = Attention(q, k, v, bias, dropout, is_causal, scale)
    return attention.gradients(grad, output, log_sum_exp)[:3]


@lowers(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    query_starts: object,
    key_starts: object,
    most_queries: object,
    most_keys: object,
    dropout: float,
    is_causal: bool,
    seed: object,
    offset: object,
    scale: float | None,
) -> Results:
    return _flash(q, k, v, dropout, is_causal, scale).gradients(grad, output, log_sum_exp)[:3]


@lowers(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    output: Tensor,
    log_sum_exp: Tensor,
    seed: object,
    offset: object,
    dropout: float,
    wanted: object,
    is_causal: bool,
    scale: float | None,
) -> Results:
    return Attention(q, k, v, bias, dropout, is_causal, scale).gradients(grad, output, log_sum_exp)


@lowers(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    seed: object,
    offset: object,
    bias: Tensor | None,
    query_starts: object,
    key_starts: object,
    most_queries: object,
    most_keys: object,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Results:
    attention = Attention(q, k, v, bias, dropout, is_causal, scale)
    return attention.gradients(grad, output, s.reshape(log_sum_exp, q.shape[:-1]))[:3]
