"""Which of the user's calls a node of PyTorch's graph comes from."""

import os
import re
from functools import lru_cache
from pathlib import Path

import torch
from torch.fx import Node

from snell._core import Label

TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
FRAME = re.compile(r'File "(.+)", line (\d+)')
#: The variable from which Dynamo reached a module, as in `L['self'].layers.0`.
ROOT = re.compile(r"[LG]\['(\w+)'\]")


def label_of(node: Node) -> Label:
    meta = node.meta
    modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    module = _module(next(reversed(modules.values()))[0]) if modules else ""
    return Label(_op(node), module, _line(meta.get("stack_trace") or ""))


def _op(node: Node) -> str:
    """The function that the user called, such as `linear`, and not the ATen op that it became."""
    if calls := node.meta.get("fwd_source_fn_stack"):
        return f"{_without_number(calls[-1][0])} backward"
    if calls := node.meta.get("source_fn_stack"):
        return _without_number(calls[-1][0])
    if call := node.meta.get("torch_fn"):
        return _without_number(call[0])
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")


def _without_number(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


@lru_cache(4096)
def _module(path: str) -> str:
    return re.sub(r"^self\b\.?", "", ROOT.sub(r"\1", path))


@lru_cache(4096)
def _line(stack_trace: str) -> str:
    """The innermost frame outside PyTorch, if any is. Folders are left out: labels get exported."""
    frames = FRAME.findall(stack_trace)
    own = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)] or frames
    return f"{Path(own[-1][0]).name}:{own[-1][1]}" if own else ""
