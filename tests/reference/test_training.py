"""Gradients, optimisers and the examples that train, against PyTorch, PEFT and Gymnasium."""

import re
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
import torch
import transformers
from example_support import byte_tokenizer, randomized, run, slow
from harness import execute
from safetensors.torch import load_file, save_file
from torch import nn

STEPS = 100


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.block = nn.TransformerEncoderLayer(
            16, 2, 32, 0, "gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Linear(16, 20)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.block(self.embedding(ids), mask)).transpose(1, 2)


def transformer():
    return Transformer(), torch.randint(20, (3, 4, 12)), torch.randint(20, (3, 4, 12))


def convnet():
    first = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    second = [nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU()]
    model = nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    return model, torch.randn(3, 4, 3, 10, 10), torch.randint(5, (3, 4))


@pytest.mark.parametrize(
    "make, kind",
    [
        (transformer, "adamw"),
        (convnet, "sgd"),
        pytest.param(convnet, "adamw", marks=slow),
    ],
)
def test_gradients_and_a_hundred_steps_follow_pytorch(make, kind, tmp_path):
    torch.manual_seed(0)
    model, inputs, targets = make()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    save_file({"inputs": inputs, "targets": targets}, tmp_path / "batches.safetensors")
    losses = [*map(float, execute("train_steps", make.__name__, kind, tmp_path, STEPS).split())]
    gradients = load_file(tmp_path / "gradients.safetensors")

    optimizer = (
        torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        if kind == "adamw"
        else torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.01, nesterov=True)
    )
    expected = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs[step % 3]), targets[step % 3])
        loss.backward()
        for name, parameter in model.named_parameters() if step == 0 else []:
            torch.testing.assert_close(gradients[name], parameter.grad, rtol=1e-4, atol=1e-6)
        if kind == "adamw":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + step / 50)
        optimizer.step()
        expected.append(loss.item())
    print("largest difference of a loss:", np.abs(np.array(losses) - expected).max())
    assert expected[-1] < 0.8 * expected[0]
    assert losses == pytest.approx(expected, abs=1e-3)


def test_cartpole_steps_as_gymnasium_does():
    environment = gymnasium.make("CartPole-v1").unwrapped
    random = np.random.default_rng(0)
    carts = np.c_[random.uniform(-1, 1, (500, 4)) * [2.5, 3, 0.22, 3], random.integers(2, size=500)]
    expected = []
    for *state, push in carts:
        environment.reset()
        environment.state = np.array(state)
        observation, _, failed, *_ = environment.step(int(push))
        expected.append([*observation, failed])
    printed = execute("cartpole_steps", stdin=" ".join(map(str, carts.flat)))
    assert 0 < sum(row[-1] for row in expected) < len(expected)
    np.testing.assert_allclose(np.array(printed.split(), float).reshape(-1, 5), expected, atol=1e-6)


@slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_balances_the_pole(seed):
    assert float(re.findall(r"mean return ([\d.]+)", run("ppo", seed)[0])[-1]) >= 475


def printed_losses(name, *arguments):
    return [float(line.split()[-1]) for line in run(name, *arguments)[0].splitlines()]


@slow
def test_gpt_learns_and_resumes_exactly(tmp_path):
    text = tmp_path / "text"
    text.write_text("Light takes the quickest path through glass and water. " * 20)
    whole = printed_losses("train_gpt", text, tmp_path / "whole", 100)
    halves = [printed_losses("train_gpt", text, tmp_path / "halves", 50)[0] for _ in range(2)]
    assert whole == halves
    assert whole[-1] < 1
    curve = ElementTree.parse(tmp_path / "whole/loss.svg").find("{*}polyline")
    assert len(curve.get("points").split()) == 100


@slow
def test_lora_writes_an_adapter_that_peft_loads(tmp_path):
    peft = pytest.importorskip("peft")
    tokenizer = byte_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = randomized(transformers.LlamaForCausalLM(config))
    model.save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text("Light takes the quickest path.")
    ids = torch.tensor([tokenizer.encode((tmp_path / "text").read_text()).ids])
    losses = printed_losses("lora", tmp_path, tmp_path / "text", tmp_path / "longer", 31)
    printed_losses("lora", tmp_path, tmp_path / "text", tmp_path / "adapter", 30)
    assert losses[0] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert losses[-1] == pytest.approx(tuned(ids, labels=ids).loss.item(), abs=1e-4)
    assert losses[-1] < losses[0] - 0.3
