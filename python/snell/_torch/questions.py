"""What a model asks about its tensors while it is traced, such as `x.is_contiguous()`.

PyTorch gives a plain answer that holds for sizes from 2 up, so the model can branch on a size
without comparing one. Each call with such an answer is kept, to be made again with sizes of 1.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from snell._torch.sizes import expression, formula

#: The modules that trace a model. Their branches on sizes choose strides and shapes, not values.
TRACERS = ("torch._", "torch.fx.", "torch.export.", "torch.utils.", "snell.")


@dataclass(frozen=True)
class _Operand:
    """All of a tensor but its elements."""

    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Question:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    structure: Any
    #: The symbols in the arguments, with their sizes in the examples.
    hints: Mapping[sympy.Symbol, int] = field(compare=False)

    def answer(self, ones: Collection[sympy.Symbol]) -> tuple[Any, bool]:
        """With these sizes at 1, and whether it is the same for all other sizes from 2 up."""
        environment = ShapeEnv()

        def size(symbol: sympy.Symbol, hint: int) -> Any:
            own = environment.create_symbol(hint, LocalSource(symbol.name), DimDynamic.DYNAMIC)
            return environment.create_symintnode(own, hint=hint)

        sizes = [1 if symbol in ones else size(symbol, hint) for symbol, hint in self.hints.items()]

        def stand_in(x: Any) -> Any:
            if isinstance(x, _Operand):
                shape, strides = list(map(stand_in, x.shape)), list(map(stand_in, x.strides))
                memory = torch.empty(2**40, dtype=x.dtype, device=x.device)
                return memory.as_strided(shape, strides, stand_in(x.offset))
            return formula(x, list(self.hints))(*sizes) if isinstance(x, sympy.Expr) else x

        try:
            with (
                torch._C.DisableTorchFunction(),
                _disable_current_modes(),
                FakeTensorMode(shape_env=environment),
            ):
                args, kwargs = pytree.tree_unflatten(map(stand_in, self.arguments), self.structure)
                known = len(environment.guards)
                return self.function(*args, **kwargs), len(environment.guards) == known
        except (RuntimeError, IndexError, ValueError):
            return None, False

    def changes(self, ones: Collection[sympy.Symbol]) -> bool:
        """Whether its answer may be another one with these sizes at 1."""
        return bool(self.hints.keys() & ones) and self.answer(ones) != (self.answer(())[0], True)


def _question(function: Callable[..., Any], args: Any, kwargs: Any) -> Question | None:
    """None if no dynamic size has a part in it."""
    hints: dict[sympy.Symbol, int] = {}

    def described(x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            environment: Any = x.node.shape_env
            known = environment.backed_var_to_val
            hints.update({each: int(known.get(each, 2)) for each in expression(x).free_symbols})
            return expression(x)
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
            return x
        shape, strides = (tuple(map(described, each)) for each in (x.shape, x.stride()))
        return _Operand(shape, strides, described(x.storage_offset()), x.dtype, x.device)

    leaves, structure = pytree.tree_flatten((args, kwargs))
    arguments = tuple(map(described, leaves))
    return Question(function, arguments, structure, hints) if hints else None


class Questions(TorchFunctionMode):
    """Records a model's questions. It is given the answers that it would get with `ones` at 1."""

    def __init__(self, ones: Collection[sympy.Symbol]) -> None:
        super().__init__()
        self._ones = ones
        self.asked: set[Question] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return result
        parts = result if isinstance(result, tuple) else [result]
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not all(isinstance(each, int) for each in parts) or caller.startswith(TRACERS):
            return result
        question = _question(function, args, kwargs or {})
        if question is None:
            return result
        self.asked.add(question)
        return question.answer(self._ones)[0] if question.changes(self._ones) else result

    @contextmanager
    def inside(self, module: torch.nn.Module) -> Iterator[None]:
        """It has to be the innermost mode to see who calls, so the module's own call enters it."""

        def enter(*_: object) -> None:
            self.__enter__()  # type: ignore[no-untyped-call]

        def leave(*_: object) -> None:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

        with (
            module.register_forward_pre_hook(enter, prepend=True),
            module.register_forward_hook(leave, always_call=True),
        ):
            yield
