"""Trains the character model of lstm.cpp on a text file, and writes it to a folder."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file


class CharacterModel(torch.nn.Module):
    def __init__(self, embedding_size: int, hidden_size: int, num_layers: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, embedding_size)
        self.lstm = torch.nn.LSTM(embedding_size, hidden_size, num_layers)
        self.head = torch.nn.Linear(hidden_size, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The logits of the byte that follows each one of `text`, which is [steps, ...]."""
        logits: torch.Tensor = self.head(self.lstm(self.embedding(text))[0])
        return logits


def train(text: bytes, folder: Path, steps: int, hidden_size: int = 128) -> CharacterModel:
    config = {"embedding_size": 32, "hidden_size": hidden_size, "num_layers": 2}
    model = CharacterModel(**config)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    windows = torch.tensor(list(text)).unfold(0, min(len(text), 48), 1)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), [16])].T
        loss = torch.nn.functional.cross_entropy(model(batch[:-1]).movedim(-1, 1), batch[1:])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    train(arguments.text.read_bytes(), arguments.folder, arguments.steps)
