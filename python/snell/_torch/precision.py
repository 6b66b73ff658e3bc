"""PyTorch's setting for the precision of convolutions, which Dynamo does not guard by itself."""

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch.fx import GraphModule

from snell._torch.nodes import example


def has_cudnn_convolution(module: GraphModule) -> bool:
    nodes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    return any(example(node).is_cuda and example(node).dtype == torch.float32 for node in nodes)


def guard_convolution_precision() -> None:
    """Makes Dynamo compile the frame that it is tracing again, once the setting has changed."""
    if frame := getattr(symbolic_convert.tls, "current_tx", None):
        settings = AttrSource(frame.import_source("torch.backends.cudnn"), "conv")
        install_guard(AttrSource(settings, "fp32_precision").make_guard(GuardBuilder.EQUALS_MATCH))
