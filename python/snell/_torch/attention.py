"""Keeps `scaled_dot_product_attention` in one piece.

Where none of PyTorch's own kernels suits the arguments, it traces f32 products of operands that
it has scaled beforehand. Those may not be rounded to halves, and so could not use tensor cores.
"""

import torch
from torch import Tensor

aten = torch.ops.aten
UNFUSED = aten._scaled_dot_product_attention_math.default
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """As the fused op that takes the most, which is only ever traced and lowered."""
    batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])  # type: ignore[no-untyped-call]

    def with_four_axes(x: Tensor) -> Tensor:
        x = x.expand(*batch, *x.shape[-2:])
        return x[(None,) * (4 - x.dim())] if x.dim() <= 4 else x.flatten(0, -4)

    if mask is not None:
        mask = with_four_axes(mask.expand(*batch, q.size(-2), k.size(-2)))
    operands = with_four_axes(q), with_four_axes(k), with_four_axes(v), mask
    output: Tensor = aten._scaled_dot_product_efficient_attention(
        *operands, torch.is_grad_enabled(), 0.0, is_causal, scale=scale
    )[0]
    return output.contiguous().view(*batch, *output.shape[-2:])


def in_place_of_unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    # This checks the arguments, and gives the weights, which are as good as never used.
    arguments = q, k, v, attn_mask, dropout_p, is_causal, dropout_mask
    output, weights = UNFUSED._op_dk(COMPOSITE, *arguments, scale=scale, enable_gqa=enable_gqa)
    # The fused op keeps an f32 log-sum-exp for its gradient.
    suits = q.dtype in (torch.float16, torch.bfloat16, torch.float32) and dropout_p == 0
    # In halves that gradient loses what the values have in common, and eager's here does not.
    if q.dtype != torch.float32 and output.requires_grad:
        suits = False
    if not suits or q.device.type not in ("cpu", "cuda") or q.is_nested or _is_empty(q, k, v):
        return output, weights
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    return _fused(q, k, v, attn_mask, is_causal, scale), weights


def _is_empty(*tensors: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for x in tensors for size in x.shape)
