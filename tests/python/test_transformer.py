"""PyTorch's transformer modules in inference, where eager takes its fused path."""

import numpy as np
import pytest
import snell
import torch
from support import DEVICE, assert_same, check, quickly, randn, tensor
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*nested", "ignore:.*mismatched")
# On a GPU, eager's GELU here is the approximation by tanh.
CLOSE = {"rtol": 1e-4, "atol": 1e-4 if DEVICE == "cpu" else 2e-3}


@pytest.fixture(autouse=True)
def inference():
    before = len(snell.reports())
    with torch.no_grad():
        yield
    assert not any(report.fallbacks for report in snell.reports()[before:])


def with_random_weights(module):
    for weight in module.parameters():
        weight.add_(torch.randn_like(weight) / 4)
    return module.to(DEVICE).eval()


def layer(**options):
    return with_random_weights(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options))


def padding(lengths, longest=5):
    return torch.arange(longest, device=DEVICE) >= tensor(lengths)[:, None]


def causal():
    return nn.Transformer.generate_square_subsequent_mask(5, DEVICE)


def by_head():
    return (randn(6, 5, 5) > 0).triu(1)


#: The layer's options, its mask and its padding mask.
CASES = {
    "causal": ({"norm_first": True, "activation": "gelu"}, lambda: (causal(), None)),
    "an empty sequence": ({"layer_norm_eps": 0.5}, lambda: (None, padding([5, 0, 2]))),
    "both masks": ({"norm_first": True}, lambda: (by_head(), padding([5, 3, 2]))),
    "finite floats": ({}, lambda: (randn(5, 5).relu().triu(1), None)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_encoder_layer_compiles_whole(name):
    options, masks = CASES[name]
    model, inputs = layer(**options), (randn(3, 5, 16), *masks())
    assert_same(quickly(model)(*inputs), model(*inputs), **CLOSE)


def test_its_kernels_are_right():
    check(layer(), randn(3, 5, 16), None, padding([5, 0, 2]), **CLOSE)


def test_a_new_length_or_batch_compiles_nothing():
    model = layer()
    compiled, before = quickly(model, dynamic=True), len(snell.reports())
    for lengths in ([5, 3, 2], [7, 1, 4, 6]):
        inputs = randn(len(lengths), lengths[0], 16), None, padding(lengths, lengths[0])
        assert_same(compiled(*inputs), model(*inputs), **CLOSE)
    assert len(snell.reports()) == before + 1


def test_an_encoder_agrees_with_eager_except_where_nested_tensors_leave_zeros():
    model = nn.TransformerEncoder(layer(), 2).eval()
    inputs = randn(3, 5, 16), None, padding([5, 3, 2])
    compared = ~inputs[2]
    assert_same(quickly(model)(*inputs)[compared], model(*inputs)[compared], **CLOSE)


@pytest.mark.parametrize("weights", [None, "averaged", "by head"])
def test_multi_head_attention_compiles_as_a_module_and_as_the_fused_op(weights):
    model = with_random_weights(nn.MultiheadAttention(16, 2, batch_first=True))
    wanted = weights is not None, weights == "averaged"

    def function(x, key, value, hidden, padded):
        results = model(x, x, x, padded, wanted[0], hidden, wanted[1])
        fused = torch._native_multi_head_attention(
            x, key, value, 16, 2, *model.parameters(), padded, *wanted, 1
        )
        return results, fused[: 1 + wanted[0]]

    inputs = randn(3, 5, 16), randn(3, 5, 16), randn(3, 5, 16), by_head(), padding([5, 3, 2])
    torch.testing.assert_close(quickly(function)(*inputs), function(*inputs), **CLOSE)


def test_an_encoder_layer_is_exported(tmp_path):
    model, x = layer().cpu(), torch.randn(3, 5, 16)
    snell.export(model, [x], tmp_path / "layer.snell")
    output = snell.interpret(snell.Graph.load(tmp_path / "layer.snell"), {"src": x})["output"]
    np.testing.assert_allclose(np.from_dlpack(output), model(x), **CLOSE)
