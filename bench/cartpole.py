"""The rollout of examples/ppo.cpp in eager PyTorch, with nothing read back within it."""

import math

import torch
from torch import Tensor, nn

HORIZON, HIDDEN, LONGEST_EPISODE = 32, 64, 500


def advance(carts: Tensor, pushes_right: Tensor) -> Tensor:
    gravity, pole_mass, mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
    _, speed, angle, spin = carts.unbind(1)
    sine, cosine = angle.sin(), angle.cos()
    force = torch.where(pushes_right, 10.0, -10.0)
    push = (force + pole_mass * half_length * spin * spin * sine) / mass
    turn = (gravity * sine - cosine * push) / (
        half_length * (4 / 3 - pole_mass / mass * cosine * cosine)
    )
    drive = push - pole_mass * half_length / mass * turn * cosine
    return carts + seconds * torch.stack([speed, drive, spin, turn], 1)


class Rollout:
    def __init__(self, count: int, device: str) -> None:
        layers = [nn.Linear(4, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, HIDDEN), nn.Tanh()]
        self.policy = nn.Sequential(*layers, nn.Linear(HIDDEN, 1)).to(device)
        self.carts = torch.zeros(count, 4, device=device)
        self.ages, self.returns = torch.zeros(2, count, device=device)

    @torch.no_grad()
    def __call__(self) -> float:
        """The mean return of each cart's latest episode."""
        steps = []
        for _ in range(HORIZON):
            starts = torch.empty_like(self.carts).uniform_(-0.05, 0.05)
            seen = torch.where((self.ages == 0)[:, None], starts, self.carts)
            odds = self.policy(seen)[:, 0]
            right = torch.rand_like(odds) < odds.sigmoid()
            self.carts = advance(seen, right)
            ages = self.ages + 1
            failed = (self.carts[:, 0].abs() > 2.4) | (self.carts[:, 2].abs() > math.radians(12))
            ends = failed | (ages == LONGEST_EPISODE)
            self.returns = torch.where(ends, ages, self.returns)
            self.ages = ages.masked_fill(ends, 0)
            steps.append((seen, odds, right, self.carts, self.ages))
        seen, odds, right, reached, ages = map(torch.stack, zip(*steps, strict=True))
        pushes = right * 2.0 - 1
        self.record = seen, reached, pushes, nn.functional.logsigmoid(odds * pushes), ages
        return float(self.returns.mean())
