"""Times whole models under torch.compile(backend="snell"), in turns with a peer.

On a GPU the peer is Inductor, the models are in bf16, and both are replayed from CUDA graphs. On
the CPU the peer is eager PyTorch, in f32 and with smaller batches. The weights are random.
"""

import argparse
import copy
import os
import re
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import snell
import torch
from kernels import in_turns, replayed
from results import Measurement, save_measurements
from torch import Tensor, nn

# transformers imports a package called kernels, which the script beside this one would hide.
sys.path.remove(os.path.dirname(sys.modules.pop("kernels").__file__ or ""))

Case = tuple[nn.Module, Tensor]


class Bert(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig())

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        result = self.model(ids)
        return result.last_hidden_state, result.pooler_output


def bert(batch: int, length: int) -> Case:
    return Bert(), torch.randint(0, 30000, (batch, length))


def vision(name: str, batch: int, layout: torch.memory_format) -> Case:
    import timm

    # By default a residual block starts as the identity, which would hide errors within it.
    options: dict[str, Any] = {"zero_init_last": False} if "resnet" in name else {}
    model: Any = timm.create_model(name, **options)
    images = torch.randn(batch, 3, 224, 224)
    return model.to(memory_format=layout), images.to(memory_format=layout)


def models(on_gpu: bool) -> dict[str, Callable[[], Case]]:
    images, texts = (32, 8) if on_gpu else (2, 1)
    return {
        f"vit-b16 {images}": partial(
            vision, "vit_base_patch16_224", images, torch.contiguous_format
        ),
        f"resnet-50 {images}": partial(vision, "resnet50", images, torch.channels_last),
        f"bert-base {texts}x512": partial(bert, texts, 512),
        "bert-base 1x128": partial(bert, 1, 128),
    }


def with_snell(model: Callable[..., Any], search_seconds: float = 0) -> Any:
    options = {"fallback": False, "libraries": False, "search_seconds": search_seconds}
    return torch.compile(model, backend="snell", dynamic=False, options=options)  # type: ignore[arg-type]


@contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        names = ["SNELL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
        with mock.patch.dict(os.environ, {name: f"{folder}/{name}" for name in names}):
            yield


def first_call(function: Callable[..., Any], x: Tensor) -> tuple[float, list[snell.Report]]:
    """Its seconds, and a report for each graph."""
    before = len(snell.reports())
    return seconds_of(function, x), snell.reports()[before:]


def own_seconds(reports: list[snell.Report]) -> float:
    return sum(report._seconds for report in reports)


def seconds_of(function: Callable[..., Any], x: Tensor) -> float:
    start = time.perf_counter()
    function(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_megabytes(function: Callable[..., Any], x: Tensor) -> float:
    """What a call needs beyond the weights and its input."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(x)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def first_result(results: Tensor | tuple[Tensor, ...]) -> Tensor:
    return (results if isinstance(results, Tensor) else results[0]).float()


def measure(
    name: str, model: nn.Module, x: Tensor, arguments: argparse.Namespace
) -> tuple[dict[str, str], list[Measurement]]:
    model, x = model.to(arguments.device).eval(), x.to(arguments.device)
    if x.is_cuda:
        model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wide = torch.float32 if x.is_cuda else torch.float64
        exact = copy.deepcopy(model).to(wide)(x.to(wide) if x.is_floating_point() else x)
    row = {}
    runners = {}
    with empty_caches():
        torch.compiler.reset()
        seconds, reports = first_call(with_snell(model), x)
        row["graphs"] = str(len(reports))
        row["first call, s"] = f"{seconds:.1f}"
        row["Snell's share"] = f"{own_seconds(reports):.1f}"
        torch.compiler.reset()
        runners["Snell, first plan"] = with_snell(model)
        _, reports = first_call(runners["Snell, first plan"], x)
        row["from a warm cache"] = f"{own_seconds(reports):.2f}"
        peer = model
        if x.is_cuda and not arguments.no_peer:
            peer = torch.compile(model, dynamic=False)  # type: ignore[assignment]
            row["Inductor's first call"] = f"{seconds_of(peer, x):.1f}"
    if arguments.search > 0:
        runners["Snell, searched"] = with_snell(model, arguments.search)
        _, reports = first_call(runners["Snell, searched"], x)
    if arguments.explain:
        print(*reports, sep="\n")
    ours = list(runners.values())[-1]
    runners["eager" if peer is model else "Inductor"] = peer

    def timer(function: Callable[..., Any]) -> Callable[[], float]:
        function(x)
        return replayed(function, [[x]], 1) if x.is_cuda else partial(seconds_of, function, x)

    times = in_turns(name, {runner: timer(each) for runner, each in runners.items()}, "ms")
    row |= {f"{each.runner}, ms": f"{each.median:.3f}" for each in times}
    row["speed"] = f"{times[-1].median / times[-2].median:.2f}"
    errors = [
        (first_result(function(x)) - first_result(exact)).norm() / first_result(exact).norm()
        for function in (ours, model)
    ]
    row["error, ours / eager's"] = " / ".join(f"{error:.1e}" for error in errors)
    if x.is_cuda:
        peaks = [peak_megabytes(function, x) for function in (ours, model)]
        row["peak MB, ours / eager's"] = " / ".join(f"{peak:.0f}" for peak in peaks)
    return row, times


def call_cost(device: str) -> str:
    """The host's time for a call of a graph that does next to nothing."""
    x = torch.randn(8, device=device)
    functions = [
        torch.compile(lambda x: x * 2 + 1, backend="snell"),
        torch.compile(lambda x: x * 2 + 1),
    ]
    samples: list[list[float]] = [[], []]
    for _ in range(51):
        for function, times in zip(functions, samples, strict=True):
            seconds_of(function, x)
            times.append(
                timeit.timeit(partial(function, x), timer=time.thread_time, number=500) / 500
            )
    ours, theirs = (1e6 * statistics.median(times) for times in samples)
    return f"A call of a tiny graph: {ours:.2f} µs, and Inductor's {theirs:.2f} µs."


class Layer(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attend = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attend(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)  # type: ignore[no-any-return]


def growth(device: str) -> str:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    x = torch.randn(1, 128, 256, device=device, dtype=dtype)
    lines = ["| layers | first call, s | Snell's share | from a warm cache |", "|---|---|---|---|"]
    for count in (10, 30, 100):
        model = nn.Sequential(*(Layer() for _ in range(count))).to(device, dtype)
        with empty_caches():
            torch.compiler.reset()
            first = seconds_of(with_snell(model), x)
            torch.compiler.reset()
            with_snell(model)(x)
        cold, warm = (report._seconds for report in snell.reports()[-2:])
        lines.append(f"| {count} | {first:.1f} | {cold:.2f} | {warm:.2f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of models, 'call' and 'layers'")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--search", type=float, default=0, help="seconds for each model")
    parser.add_argument("--explain", action="store_true", help="print each model's report")
    parser.add_argument("--no-peer", action="store_true", help="compare with eager, not Inductor")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample there")
    arguments = parser.parse_args()
    device = snell.Device(arguments.device, torch.get_num_threads())
    print(f"{device.description}, PyTorch {torch.__version__}\n")
    torch.set_grad_enabled(False)
    # Whichever compiled first would pay for loading Dynamo.
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1, device=arguments.device))
    speeds: list[float] = []
    measurements = []
    for name, make in models(arguments.device != "cpu").items():
        if not re.search(arguments.pattern, name):
            continue
        torch.manual_seed(0)
        row, times = measure(name, *make(), arguments)
        measurements += times
        if not speeds:
            print(f"| model | {' | '.join(row)} |\n|{'---|' * (len(row) + 1)}")
        print(f"| {name} | {' | '.join(row.values())} |", flush=True)
        speeds.append(float(row["speed"]))
    if arguments.json:
        save_measurements(arguments.json, measurements)
    if len(speeds) > 1:
        print(f"\nGeometric mean: {statistics.geometric_mean(speeds):.2f}")
    for name, study in (("call", call_cost), ("layers", growth)):
        if re.search(arguments.pattern, name):
            print(f"\n{study(arguments.device)}", flush=True)


if __name__ == "__main__":
    main()
