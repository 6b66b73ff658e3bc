"""Runs PyTorch's OpInfo samples through the backend with fallback off, and judges each op."""

import copy
import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any

import snell
import torch
from snell._torch.backend import compile_aten
from snell._torch.options import Options
from snell.aten import decompositions
from torch._functorch.aot_autograd import aot_function
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

LEFT_OUT = ("linalg.", "fft.", "sparse.", "special.", "signal.")
RANDOM = """
    bernoulli cauchy exponential geometric log_normal multinomial normal rand_like randint
    randint_like randn randn_like uniform svd_lowrank pca_lowrank dropout dropout2d dropout3d
    alpha_dropout feature_alpha_dropout rrelu fractional_max_pool2d fractional_max_pool3d
""".split()  # noqa: SIM905
#: Their results hold anything.
UNINITIALISED = ("empty", "new_empty")
#: Of equal elements they may pick any. The number is where `dim` is among their arguments.
PICKERS = {
    "sort": 0,
    "argsort": 0,
    "topk": 1,
    "kthvalue": 1,
    "median": 0,
    "nanmedian": 0,
    "mode": 0,
}
#: PyTorch decomposes them before a backend sees them, and then rounds bytes unlike eager.
RESIZERS = ("nn.functional.interpolate", "nn.functional.upsample_bilinear")
#: Relative and absolute.
TOLERANCES = {
    torch.float64: (1e-9, 1e-9),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 8e-3),
}


class Verdict(Enum):
    """An op has the worst verdict of its samples, and the worst come first."""

    WRONG = "wrong"
    CRASHED = "crashed in Snell"
    UNSUPPORTED = "unsupported"
    UNTRACEABLE = "not traceable by PyTorch"
    NOT_COMPILED = "right, but run by PyTorch"
    PASSED = "passed"
    NO_SAMPLES = "no sample runs in eager"


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    #: The most for each op. They are drawn with `seed`.
    samples: int = 10
    seed: int = 0
    interpret: bool = False
    dynamic: bool = False
    #: Compare gradients too.
    backward: bool = False


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""
    samples: int = 1


@cache
def catalogue() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db  # It takes seconds.

    return {
        op.full_name: op
        for op in op_db
        if not op.name.startswith(LEFT_OUT) and op.name.split(".")[-1] not in RANDOM
    }


def names(dtype: torch.dtype, settings: Settings) -> list[str]:
    """The ops that PyTorch itself has for the type."""
    kind = torch.device(settings.device).type
    return [
        name
        for name, op in catalogue().items()
        if op.supports_dtype(dtype, kind)
        and (not settings.backward or (op.supports_autograd and dtype.is_floating_point))
    ]


def judge(name: str, dtype: torch.dtype, settings: Settings) -> Outcome:
    op = catalogue()[name]
    torch.zeros(1, device=settings.device).item()  # Raises if a GPU's fault has spoilt the process.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(settings.seed)
        try:
            samples = list(enumerate(op.sample_inputs(settings.device, dtype, settings.backward)))
        except Exception as error:
            return Outcome(Verdict.NO_SAMPLES, _summary(error), 0)
        random.Random(settings.seed).shuffle(samples)
        outcomes = [Outcome(Verdict.NO_SAMPLES, samples=0)]
        for number, sample in [*samples[: settings.samples], *_extremes(op, dtype, settings)]:
            outcome = Trial(op, sample, settings).outcome()
            outcomes.append(replace(outcome, detail=f"sample {number}: {outcome.detail}"))
    worst = min(outcomes, key=lambda outcome: list(Verdict).index(outcome.verdict))
    return replace(worst, samples=sum(outcome.samples for outcome in outcomes))


def _extremes(op: Any, dtype: torch.dtype, settings: Settings) -> list[tuple[str, Any]]:
    """One more sample for an elementwise op: the edges of the type, or every pair of them."""
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo

    if settings.backward or not isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo):
        return []
    if dtype.is_floating_point and op.name in ("byte", "char", "short", "int", "long"):
        return []  # What a float that is out of range becomes is unspecified.
    if dtype.is_floating_point:
        sizes = [0, 1e-20, 1e-3, 0.5, 1, 2, 2.5, 3, 30, 1e4, 1e20, math.inf]
        x = torch.tensor([math.nan, *sizes, *(-float(size) for size in sizes)], dtype=torch.float64)
    else:
        most = 1 if dtype == torch.bool else torch.iinfo(dtype).max
        x = torch.tensor([1, -1, 2, -2, 3, -7, 64, most, -most])
    x = x.to(settings.device, dtype)
    if isinstance(op, UnaryUfuncInfo):
        return [("of extremes", SampleInput(x, **op.sample_kwargs(settings.device, dtype, x)[0]))]
    return [
        (
            "of extremes",
            SampleInput(x[:, None], x, **op.sample_kwargs(settings.device, dtype, x)[0]),
        )
    ]


class Trial:
    """One sample, as a function of its tensors."""

    def __init__(self, op: Any, sample: Any, settings: Settings) -> None:
        self.op, self.sample, self.settings = op, sample, settings
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.traced = False
        self.compiled = False
        self.left_to_pytorch: list[str] = []

    def outcome(self) -> Outcome:
        try:
            expected = self._results(self._call, self.tensors)
        except Exception as error:
            return Outcome(Verdict.NO_SAMPLES, _summary(error), 0)
        traced = aot_function(
            self._call,
            self._compile,
            decompositions=decompositions(),
            dynamic=self.settings.dynamic,
        )
        try:
            actual = self._results(traced, self.tensors)
        except Exception as error:
            if isinstance(error, snell.Error) and "fallback is off" in str(error):
                return Outcome(Verdict.UNSUPPORTED, _summary(error))
            return Outcome(Verdict.CRASHED if self.traced else Verdict.UNTRACEABLE, _summary(error))
        if difference := self._difference(actual, expected):
            return Outcome(Verdict.WRONG, difference)
        if self.left_to_pytorch or not self.compiled:
            return Outcome(Verdict.NOT_COMPILED, " ".join(self.left_to_pytorch))
        return Outcome(Verdict.PASSED)

    def _call(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(each, torch.Tensor) else each for each in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        # A view that is a result would be made by PyTorch. Its copy is made by Snell.
        return tree_map_only(torch.Tensor, torch.clone, self.op.op(first, *args, **kwargs))

    def _compile(self, module: GraphModule, _: object) -> Callable[[list[Any]], Any]:
        self.traced = True
        function: Any = compile_aten(
            module, Options(fallback=False, interpret=self.settings.interpret)
        )
        for node in function.__self__.graph.nodes:
            self.compiled |= node.op == "call_function" and node.name.startswith(
                ("run", "interpret")
            )
            if isinstance(node.target, OpOverload) and not self._is_excused(node.target):
                self.left_to_pytorch.append(str(node.target))

        def run(arguments: list[Any]) -> Any:
            return function(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _is_excused(self, op: OpOverload) -> bool:
        """Assertions, and the views that autograd saves or returns, are PyTorch's by design."""
        is_alias = op is torch.ops.aten.alias.default
        return "assert" in str(op) or is_alias or (op.is_view and self.settings.backward)

    def _results(self, function: Callable[..., Any], tensors: list[torch.Tensor]) -> list[Any]:
        """What it returns, what it leaves in its inputs, and their gradients."""
        inputs = copy.deepcopy([x.detach() for x in tensors])
        varied = [
            x.requires_grad_() for x, y in zip(inputs, tensors, strict=True) if y.requires_grad
        ]
        results = tree_leaves(function(*inputs))
        ends = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
        gradients: list[Any] = []
        if ends:
            seeds = [(torch.arange(y.numel()) % 7 - 2.5).view(y.shape).to(y) for y in ends]
            gradients += torch.autograd.grad(ends, varied, seeds, materialize_grads=True)
        found = [*self._specified(results), *inputs, *gradients]
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, found)

    def _specified(self, results: list[Any]) -> list[Any]:
        """The results, less what PyTorch leaves open."""
        name, args = self.op.name, self.sample.args
        if name.startswith(UNINITIALISED):
            return [torch.zeros_like(each) for each in results]
        if name not in PICKERS or self.sample.kwargs.get("stable"):
            return results
        if len(results) == 1 and name != "argsort":
            return results
        x = torch.atleast_1d(self.sample.input.detach())
        axis = self.sample.kwargs.get("dim", [*args[PICKERS[name] :], -1][0])
        places = results[-1] if results[-1].dim() == x.dim() else results[-1].unsqueeze(axis)
        picked = [*(each.view(places.shape) for each in results[:-1]), x.gather(axis, places)]
        if name == "topk" and not self.sample.kwargs.get("sorted", [*args[3:], True][0]):
            picked = [each.sort(axis).values for each in picked]
        return [*picked, places.sort(axis).values.diff(dim=axis) == 0, *results[-1].shape]

    def _difference(self, actual: list[Any], expected: list[Any]) -> str:
        if len(actual) != len(expected):
            return f"{len(actual)} results, not {len(expected)}"
        for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            rtol, atol = TOLERANCES.get(getattr(theirs, "dtype", None), (0, 0))  # type: ignore[arg-type]
            if self.op.name in RESIZERS and theirs.dtype == torch.uint8:
                atol = 1
            try:
                torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                if not self._is_as_accurate(place, ours, theirs, rtol, atol):
                    return f"result {place}: {' '.join(str(error).split())}"
        return ""

    def _is_as_accurate(self, place: int, ours: Any, theirs: Any, rtol: float, atol: float) -> bool:
        """Whether each element is near eager's, or within thrice eager's worst error of f64's."""
        if rtol == 0 or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        wide = [x.double() if x.is_floating_point() else x for x in self.tensors]
        try:
            exact = self._results(self._call, wide)[place].double()
        except Exception:
            return False
        worst = (theirs - exact).nan_to_num(0, 0, 0).abs().max().item()
        near = torch.isclose(ours.double(), theirs.double(), rtol, atol, equal_nan=True)
        return bool((near | torch.isclose(ours.double(), exact, rtol, atol + 3 * worst)).all())


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
