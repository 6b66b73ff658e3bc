"""Seeded random programs on data that is hard on sums, judged beside eager PyTorch and f64.

    python tests/python/random_programs.py FIRST:COUNT [cpu | cuda | host-cuda] [PROCESSES]

prints each program that comes out wrong, and a count of the verdicts.
"""

import collections
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import snell
import torch
import torch.nn.functional as F
from snell._torch import backend
from snell._torch.options import Options
from support import BUILD

LONG = 10**7


def each_row(shape, values):
    return values((*shape[:-1], 1)).expand(shape).clone()


def with_outlier(shape):
    x = torch.randn(shape)
    x.view(-1)[random.choice([0, -1])] = 1e4
    return x


DATA = {
    "normal": torch.randn,
    "positive": lambda shape: torch.rand(shape) + 0.01,
    "near 100": lambda shape: torch.rand(shape) + 100,
    "1e5 ± 1": lambda shape: torch.randn(shape) + 1e5,
    "1e25": lambda shape: torch.randn(shape) * 1e25,
    "1e-25": lambda shape: torch.randn(shape) * 1e-25,
    "1e18": lambda shape: torch.randn(shape) * 1e18,
    "1e-18": lambda shape: (torch.rand(shape) + 0.01) * 1e-18,
    "subnormal": lambda shape: (torch.rand(shape) + 0.1) * 1e-38,
    "constant": lambda shape: torch.full(shape, random.random() * random.choice([1, 1e4])),
    "constant rows": lambda shape: each_row(shape, lambda rows: torch.rand(rows) * 1e4),
    "rising": lambda shape: torch.linspace(0, 3 + random.random(), math.prod(shape)).view(shape),
    "outlier": with_outlier,
}

# In these, x is the value so far, y an input of its shape, s an input with no axes, m a mask of its
# shape, c a constant, and a one of its axes.
KEEPING_THE_SHAPE = [
    "x * c", "x / c", "x * s", "x / s", "x * y", "x + y", "x - y", "x.square()", "x.tanh()",
    "x.sigmoid()", "F.silu(x)", "(x.tanh() - 88).exp()", "x.cumsum(a)", "x.softmax(a)",
    "x.log_softmax(a)", "x - x.mean(a, True)", "x / x.sum(a, True)", "F.normalize(x, dim=a)",
    "x / x.abs().amax(a, True).detach()", "x * (x.square().mean(a, True) + 1e-6).rsqrt()",
    "(x - x.mean(a, True)) / (x.std(a, keepdim=True) + 1e-5)", "F.layer_norm(x, x.shape[-1:]) + 1",
    "F.rms_norm(x, x.shape[-1:])", "F.group_norm(x[None], 1)[0] + 1",
    "F.batch_norm(x[None], None, None, training=True)[0] + 1",
]  # fmt: skip
REDUCING = [
    "x.sum(a, True)", "x.mean(a, True)", "x.var(a, keepdim=True)", "x.std(a, keepdim=True)",
    "sum(torch.var_mean(x, a, keepdim=True))", "x.logsumexp(a, True)", "x.norm(2, a, True)",
    "(x / c).sum(a, True)", "(x * s).square().sum(a, True)", "(x * y).sum(a, True)",
    "(x - x.mean(a, True)).square().mean(a, True)", "(x - x.mean(a, True)).pow(4).mean(a, True)",
    "(x.softmax(a) * y).sum(a, True)", "(x * y).sum(a, True) / y.sum(a, True)",
    "((x * m - (x * m).sum(a, True) / m.sum(a, True)).square() * m).sum(a, True)",
    "(x / (t := x.abs().amax(a, True).detach())).square().sum(a, True).sqrt() * t",
]  # fmt: skip
# Here w is [x's last size, 8], v is [8, 1], k is [3, x's second last size, 3], and q is like x.
MULTIPLYING = [
    "x @ w", "(x * s) @ (w * s)", "(x / c) @ w", "x @ w @ v", "x.softmax(-1) @ w",
    "x / x.sum(-1, True) @ w", "F.rms_norm(x, x.shape[-1:]) @ w", "(x @ w) / s",
    "(x * c) @ q.mT", "F.scaled_dot_product_attention(x[None], q[None], y[None])[0]",
    "F.conv1d(x, k, padding=1)", "F.conv_transpose1d(x, k.transpose(0, 1), stride=2)",
]  # fmt: skip
SHAPES = [(5, 1031), (8, 768), (300, 16), (4096, 3), (3, 40, 70), (2, 20000), (64, 64)]
LONG_SHAPES = {(LONG, 2): 0, (2, LONG): 1, (2, LONG, 2): 1, (LONG, 1, 2): 0, (1, 2, LONG): 2}


@dataclass
class Program:
    source: str
    inputs: dict  # By name: the shape, and the kind of data.
    dtype: torch.dtype
    with_gradients: bool

    def draw(self):
        return [
            (torch.rand(shape) < 0.7 if kind == "mask" else DATA[kind](shape).to(self.dtype))
            for shape, kind in self.inputs.values()
        ]

    def function(self):
        names = {"torch": torch, "F": F}
        exec(self.source, names)
        return names["f"]

    def results(self, function, inputs):
        """The output, and then the gradient for each input of floats."""
        leaves = [x.detach() for x in inputs]
        if not self.with_gradients:
            return [function(*leaves)]
        floats = [x.requires_grad_() for x in leaves if x.is_floating_point()]
        output = function(*leaves)
        weights = (torch.arange(output.numel(), device=output.device) % 7 + 1).view(output.shape)
        return [output.detach(), *torch.autograd.grad(output, floats, weights.to(output.dtype))]


def random_program(seed):
    dice = random.Random(seed)
    is_long = seed % 50 == 49
    shape = dice.choice(list(LONG_SHAPES) if is_long else SHAPES)
    kind = dice.choice(list(DATA))
    inputs = {"x": (shape, kind)}
    lines = []
    x = torch.empty(shape, device="meta")
    menus = [KEEPING_THE_SHAPE] * dice.choice([0, 0, 1] if is_long else [0, 1, 1, 2])
    last = [KEEPING_THE_SHAPE, REDUCING, REDUCING] + ([] if is_long else [MULTIPLYING] * 2)
    for menu in [*menus, dice.choice(last)]:
        line = dice.choice(menu)
        while "q" in compile(line, "", "eval").co_names and x.size(-2) > 1000:
            line = dice.choice(menu)
        shapes = {"y": shape, "q": shape, "m": shape, "s": (), "v": (8, 1)}
        shapes |= {"w": (shape[-1], 8), "k": (3, shape[-2], 3)}
        for name in shapes.keys() & compile(line, "", "eval").co_names:
            inputs.setdefault(name, (shapes[name], None))
        axis = LONG_SHAPES[shape] if is_long else dice.randrange(len(shape))
        constant = dice.choice([0.1, 3.0, 1000.0, 1e20, 1e-20, 1e25, 1e-25])
        lines.append(f"    a, c = {axis}, {constant}\n    x = {line}\n")
    for name, (own, _) in sorted(inputs.items()):
        other = dice.choice(["normal", "positive", kind, dice.choice(list(DATA))])
        scale = dice.choice(["positive", "1e25", "1e-25", "1e-18", "1e18"])
        inputs[name] = own, {"x": kind, "m": "mask", "s": scale}.get(name, other)
    inputs = dict(sorted(inputs.items()))
    source = f"def f({', '.join(inputs)}):\n{''.join(lines)}    return x\n"
    dtype = torch.bfloat16 if not is_long and dice.random() < 0.1 else torch.float32
    return Program(source, inputs, dtype, dice.random() < 0.3)


def run_on_host_cuda(graph, inputs):
    """In place of the interpreter."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        graph.save(folder / "graph")
        for number, buffer in enumerate(x for key, x in inputs.items() if "size " not in key):
            elements = torch.from_dlpack(buffer).flatten().view(torch.uint8)
            elements.numpy().tofile(folder / f"input-{number}")
        subprocess.run([BUILD / "run_on_host_cuda", folder], check=True)
        outputs = sorted(folder.glob("output-*"), key=lambda path: int(path.name[7:]))
        return [torch.from_file(str(x), size=x.stat().st_size, dtype=torch.uint8) for x in outputs]


def interpret_on_host_cuda(call, symbols, inputs):
    results = run_on_host_cuda(call.graph, call._buffers(symbols, inputs))
    outputs = [call._empty(*each) for each in call._allocations(symbols)]
    for output, result in zip(outputs, results, strict=True):
        output.untyped_storage().copy_(result.untyped_storage())
    return outputs


def through_snell(program, inputs, where):
    torch.compiler.reset()
    options = Options(fallback=False, interpret=where == "host-cuda")
    compiled = torch.compile(
        program.function(),
        backend=lambda module, examples: backend.compile_captured(module, examples, options),
        fullgraph=True,
        dynamic=False,
    )
    with mock.patch.object(backend.Call, "interpret", interpret_on_host_cuda):
        return program.results(compiled, inputs)


def relative_errors(results, exact):
    def error(x, y):
        scale = y.abs().max().clamp(min=1e-300)
        distance = ((x.double() - y) / scale).norm() / (y / scale).norm().clamp(min=1e-300)
        return distance.nan_to_num(math.inf, math.inf).item()

    return [error(x, y) for x, y in zip(results, exact, strict=True)]


def beside_f64(program, device):
    """New inputs, the results for them in f64, and eager's errors."""
    inputs = [x.to(device) for x in program.draw()]
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = program.results(program.function(), wide)
    return inputs, exact, relative_errors(program.results(program.function(), inputs), exact)


def judge(seed, where):
    """Gives "right", "no answer" if eager has no accurate one, or an account of what is wrong."""
    program = random_program(seed)
    device = "cuda" if where == "cuda" else "cpu"
    random.seed(seed)
    torch.manual_seed(seed)
    inputs, exact, eager = beside_f64(program, device)
    # A gradient whose terms cancel altogether has no size to measure the rounding of those against.
    has_size = [number == 0 or bool(each.any()) for number, each in enumerate(exact)]
    accurate = 1e-3 if program.dtype == torch.float32 else 3e-2
    if min(eager) > accurate:
        return "no answer"
    results = through_snell(program, inputs, where)
    errors = zip(relative_errors(results, exact), results, has_size, strict=True)
    ours = [error if sized or not x.isfinite().all() else 0 for error, x, sized in errors]

    def is_right():
        pairs = zip(ours, eager, strict=True)
        return all(theirs > accurate or own <= 4 * theirs + 2e-5 for own, theirs in pairs)

    # Where terms cancel, eager may have been lucky. So its error is its worst on such data.
    for _ in range(8):
        if is_right():
            return "right"
        eager = list(map(max, eager, beside_f64(program, device)[2]))
    return "right" if is_right() else f"seed {seed}: {ours} against {eager}\n{program}"


def _judge(job):
    torch.set_num_threads(1)
    try:
        return judge(*job)
    except (snell.Error, RuntimeError, subprocess.CalledProcessError) as error:
        return f"seed {job[0]}: {error}\n{random_program(job[0])}"


def main(seeds, where="cpu", processes=os.cpu_count()):  # noqa: B008
    """Goes on until `count` programs have had an answer to compare with."""
    first, count = map(int, seeds.split(":"))
    verdicts = collections.Counter()
    jobs = ((seed, where) for seed in range(first, first + 2 * count))
    with multiprocessing.get_context("spawn").Pool(int(processes)) as pool:
        for verdict in pool.imap_unordered(_judge, jobs):
            if verdict.startswith("seed"):
                print(verdict.replace("\\n", "\n"), flush=True)
            verdicts["wrong" if verdict.startswith("seed") else verdict] += 1
            if verdicts["right"] + verdicts["wrong"] == count:
                break
    print(where, dict(verdicts))
    return verdicts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
