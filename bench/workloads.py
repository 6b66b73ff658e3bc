"""The benchmark's programs in PyTorch, with their sizes and their peers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Function = Callable[..., Tensor]


def scores_of(q: Tensor, k: Tensor) -> Tensor:
    scores: Tensor = (q @ k.mT).float() * q.shape[-1] ** -0.5
    return scores


def distances(scores: Tensor) -> Tensor:
    i = torch.arange(scores.shape[-1], device=scores.device)
    return i[:, None] - i


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, cap: float = 0) -> Tensor:
    s = scores_of(q, k)
    if cap:
        s = torch.tanh(s / cap) * cap
    if causal:
        s = s.masked_fill(distances(s) < 0, -torch.inf)
    return s.softmax(-1).to(v.dtype) @ v


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    f = x.float()
    return (f * (f.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype) * gain


def mlp(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    h = rms_norm(x, gain)
    return x + (F.silu(h @ gate.T) * (h @ up.T)) @ down.T


def window_attention(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    group = q.shape[1] // k.shape[1]
    s = scores_of(q, k.repeat_interleave(group, 1))
    back = distances(s)
    biased = s - slopes.float()[:, None, None] * back
    shares = biased.where((back >= 0) & (back < 1024), -torch.inf).softmax(-1)
    return shares.to(v.dtype) @ v.repeat_interleave(group, 1)


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    own, others = points.float().square().sum(-1), centres.float().square().sum(-1)
    return (own[:, None] - 2 * (points @ centres.T).float() + others).amin(-1)


def maxsim(queries: Tensor, passages: Tensor) -> Tensor:
    """ColBERT's late interaction. Large: queries x passages x tokens x tokens."""
    sim = torch.einsum("qnd,pmd->qpnm", queries, passages)
    return sim.amax(-1).float().sum(-1)


def retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """RetNet's parallel form: a decay per head and a causal mask, both multiplied in."""
    heads, n, d = q.shape[1:]
    gamma = 1 - 2.0 ** (-5 - torch.arange(heads, device=q.device) * 0.5)
    at = torch.arange(n, device=q.device)
    gap = at[:, None] - at[None, :]
    decay = gamma[:, None, None] ** gap.clamp(min=0) * (gap >= 0)
    scores = torch.matmul(q, k.transpose(-1, -2)) * d**-0.5
    return torch.matmul(scores * decay.to(q.dtype), v)


def kernel_regression(x: Tensor, y: Tensor, values: Tensor) -> Tensor:
    """Nadaraya-Watson with a von Mises-Fisher kernel, all by broadcast-and-sum."""
    x, y = F.normalize(x, dim=-1), F.normalize(y, dim=-1)
    weights = torch.exp(4 * ((x[:, None, :] * y[None, :, :]).sum(-1) - 1))
    return (weights[:, :, None] * values[None]).sum(1) / weights.sum(1, keepdim=True)


def siglip_loss(images: Tensor, texts: Tensor) -> Tensor:
    """The pairwise sigmoid loss. Large: batch x batch."""
    n, d = images.shape
    logits = (images @ texts.t()).float() * d**-0.5 - 3
    signs = 2 * torch.eye(n, device=images.device) - 1
    return -F.logsigmoid(signs * logits).sum() / n


def gated_pair_attention(
    q: Tensor, k: Tensor, v: Tensor, pair: Tensor, keep: Tensor, gate: Tensor
) -> Tensor:
    """AlphaFold's row attention: heads last but one, a shared pair bias, an added mask, a gate."""
    logits = torch.einsum("sqhc,skhc->shqk", q * q.shape[-1] ** -0.5, k)
    logits = logits + pair.permute(2, 0, 1) + 1e9 * ((keep > -1).to(q.dtype) - 1)[:, None, None, :]
    mixed = torch.einsum("shqk,skhc->sqhc", logits.softmax(-1), v)
    return mixed * gate.sigmoid()


PROGRAMS: dict[str, Function] = {
    "linear": lambda x, w: F.linear(x, w),
    "fp8_linear": lambda x, w: F.linear(x.float(), w.float()).bfloat16(),
    "f32_a_b": lambda a, b: a @ b,
    "f32_a_bT": lambda a, b: a @ b.T,
    "f32_aT_b": lambda a, b: a.T @ b,
    "f32_aT_bT": lambda a, b: a.T @ b.T,
    "f64_a_bT": lambda a, b: a @ b.T,
    "int8_a_bT": lambda a, b: torch._int_mm(a.to(torch.int8), b.to(torch.int8).T),
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": rms_norm,
    "mlp": mlp,
    "causal_attention": lambda q, k, v: attention(q, k, v, True),
    "full_attention": lambda q, k, v: attention(q, k, v, False),
    "capped_attention": lambda q, k, v: attention(q, k, v, True, 50),
    "window_attention": window_attention,
    "sigmoid_attention": lambda q, k, v: (scores_of(q, k) - 8).sigmoid().tril().to(v.dtype) @ v,
    "nearest": nearest,
    "log_partition": lambda x, w: (x @ w.T).float().logsumexp(-1),
    "thin_mlp": lambda x, up, bias, down: F.gelu(x @ up + bias, approximate="tanh") @ down,
    "maxsim": maxsim,
    "retention": retention,
    "kernel_regression": kernel_regression,
    "siglip_loss": siglip_loss,
    "gated_pair_attention": gated_pair_attention,
}


@dataclass
class Workload:
    program: str
    peer: str
    inputs: list[tuple[tuple[int, ...], float]]
    """Each input's shape, and the deviation of its elements."""
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        shapes = [shape for shape, _ in self.inputs]
        sizes = (*shapes[0], shapes[1][0]) if self.program == "linear" else shapes[0]
        return f"{self.program} {'x'.join(map(str, sizes))}"

    def make_inputs(self) -> list[Tensor]:
        return [
            (torch.randn(shape, device="cuda") * size).to(self.dtype) for shape, size in self.inputs
        ]

    def make_peer(self) -> Function:
        if self.peer == "cuBLAS":
            return PROGRAMS[self.program]
        if self.peer == "cuBLASLt":
            one = torch.ones((), device="cuda")
            return lambda x, w: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)
        if self.peer == "Inductor":
            return torch.compile(PROGRAMS[self.program], dynamic=False)
        if self.peer == "cuDNN":
            return self.cudnn
        length = self.inputs[0][0][2]
        mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length)
        flex: Function = torch.compile(flex_attention, dynamic=False)
        return lambda *qkv: flex(*qkv, lambda s, *_: torch.tanh(s / 50) * 50, mask)

    def cudnn(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal="causal" in self.program)


def matrix(rows: int, depth: int) -> tuple[tuple[int, ...], float]:
    return (rows, depth), depth**-0.5


def linear(m: int, k: int, n: int) -> Workload:
    return Workload("linear", "cuBLAS", [((m, k), 1), matrix(n, k)])


def product(program: str, dtype: torch.dtype) -> Workload:
    return Workload(program, "cuBLAS", [((4096, 4096), 20)] * 2, dtype)


def gated(rows: int) -> Workload:
    weights = [matrix(14336, 4096), matrix(14336, 4096), matrix(4096, 14336)]
    return Workload("mlp", "Inductor", [((rows, 4096), 1), ((4096,), 1), *weights])


def heads(program: str, peer: str, *shape: int) -> Workload:
    return Workload(program, peer, [(shape, 1)] * 3)


def fused(program: str, *shapes: tuple[int, ...]) -> Workload:
    return Workload(program, "Inductor", [(shape, 1) for shape in shapes])


WORKLOADS = [
    linear(4096, 4096, 4096),
    linear(8192, 8192, 8192),
    linear(2048, 4096, 14336),
    linear(128, 4096, 14336),
    linear(16, 4096, 14336),
    linear(1, 4096, 14336),
    linear(1000, 777, 3001),
    Workload("fp8_linear", "cuBLASLt", [((8192, 8192), 1)] * 2, torch.float8_e4m3fn),
    *(product(f"f32_{a}_{b}", torch.float32) for a in ("a", "aT") for b in ("b", "bT")),
    product("f64_a_bT", torch.float64),
    product("int8_a_bT", torch.int8),
    Workload("softmax", "Inductor", [((16384, 4096), 1)]),
    Workload("rms_norm", "Inductor", [((16384, 4096), 1), ((4096,), 1)]),
    gated(1),
    gated(2048),
    heads("causal_attention", "cuDNN", 4, 32, 4096, 128),
    heads("causal_attention", "cuDNN", 1, 2, 40960, 128),
    heads("full_attention", "cuDNN", 16, 12, 1024, 64),
    heads("capped_attention", "FlexAttention", 4, 16, 4096, 128),
    # Fused programs for which no library has a kernel.
    Workload(
        "window_attention",
        "Inductor",
        [((2, 16, 3000, 96), 1), ((2, 4, 3000, 96), 1), ((2, 4, 3000, 96), 1), ((16,), 0.01)],
    ),
    heads("sigmoid_attention", "Inductor", 2, 16, 4096, 80),
    Workload("nearest", "Inductor", [((65536, 128), 1), ((4096, 128), 1)]),
    Workload("log_partition", "Inductor", [((16384, 1024), 1), matrix(32000, 1024)]),
    Workload(
        "thin_mlp",
        "Inductor",
        [((131072, 128), 1), ((128, 1024), 0.09), ((1024,), 1), ((1024, 128), 0.03)],
    ),
    fused("maxsim", (64, 32, 128), (1024, 180, 128)),
    fused("retention", (2, 16, 4096, 64), (2, 16, 4096, 64), (2, 16, 4096, 128)),
    fused("kernel_regression", (16384, 64), (16384, 64), (16384, 32)),
    fused("siglip_loss", (16384, 768), (16384, 768)),
    fused(
        "gated_pair_attention",
        *[(256, 384, 8, 32)] * 3,
        (384, 384, 8),
        (256, 384),
        (256, 384, 8, 32),
    ),
]
