"""Writes data/modules.safetensors: PyTorch's modules, and what they give, for nn_test.cpp."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

torch.manual_seed(0)
torch.set_grad_enabled(False)
x, other, h0, c0 = (torch.randn(shape) for shape in [(2, 4, 6), (2, 3, 6), (4, 2, 2), (4, 2, 2)])
layer = {"dim_feedforward": 4, "batch_first": True}
m = nn.ModuleDict(
    {
        "linear": nn.Linear(6, 2),
        "embedding": nn.Embedding(4, 2),
        "conv": nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2),
        "transposed": nn.ConvTranspose2d(2, 4, (2, 1), groups=2, bias=False),
        "layer_norm": nn.LayerNorm(6, 0.1),
        "rms_norm": nn.RMSNorm(6, 0.1),
        "batch_norm": nn.BatchNorm1d(4, 0.1),
        "group_norm": nn.GroupNorm(2, 4, 0.1),
        "encoder": nn.TransformerEncoderLayer(6, 2, **layer),
        "decoder": nn.TransformerDecoderLayer(
            6, 3, activation="gelu", norm_first=True, bias=False, **layer
        ),
        "lstm": nn.LSTM(6, 2, 2, batch_first=True, bidirectional=True),
        "gru": nn.GRU(6, 2, 2, bidirectional=True),
        "plain_gru": nn.GRU(6, 2, bias=False),
        "lstm_cell": nn.LSTMCell(6, 2),
        "gru_cell": nn.GRUCell(6, 2),
    }
).eval()
for name, value in m.state_dict().items():
    if value.is_floating_point():
        value.uniform_(0 if name.endswith("running_var") else -1, 1)

tensors = {"x": x, "other": other, "h0": h0, "c0": c0, **m.state_dict()}
for name in ["linear", "conv", "transposed", "layer_norm", "rms_norm", "batch_norm", "group_norm"]:
    tensors[name + ".y"] = m[name](x)
tensors["embedding.y"] = m.embedding(torch.arange(1, 3))
# PyTorch's layers take bools that say what is hidden.
tensors["encoder.y"] = m.encoder(x, (torch.arange(4) == 2).expand(4, 4))
causal = nn.Transformer.generate_square_subsequent_mask(4) + torch.arange(4)
tensors["decoder.y"] = m.decoder(x, other, causal, (torch.arange(3) == 1).expand(4, 3))
tensors["lstm.y"], (tensors["lstm.h"], tensors["lstm.c"]) = m.lstm(x, (h0, c0))
tensors["gru.y"], tensors["gru.h"] = m.gru(x)
tensors["plain_gru.y"] = m.plain_gru(x[0])[0]
tensors["lstm_cell.y"] = m.lstm_cell(x[:, 0], (h0[0], -h0[0]))[0]
tensors["gru_cell.y"] = m.gru_cell(x[:, 0], h0[0])
save_file(
    {name: value.contiguous() for name, value in tensors.items()},
    Path(__file__).parent / "data/modules.safetensors",
)
