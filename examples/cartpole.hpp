// Gymnasium's CartPole-v1 as tensor ops, for many carts at once.
#pragma once

#include <numbers>
#include <snell/snell.hpp>

namespace cartpole {

using snell::Tensor;

inline constexpr int longest_episode = 500;

/// `carts` is [count, 4]: the position, its speed, the pole's angle, and its speed.
inline Tensor advance(const Tensor& carts, const Tensor& pushes_right) {
  constexpr double gravity = 9.8, pole_mass = 0.1, mass = 1.1, half_length = 0.5, seconds = 0.02;
  const std::vector<Tensor> parts = unbind(carts, 1);
  const Tensor &speed = parts[1], &spin = parts[3], sine = sin(parts[2]), cosine = cos(parts[2]);
  const Tensor push =
      (where(pushes_right, 10.0, -10.0) + pole_mass * half_length * spin * spin * sine) / mass;
  const Tensor turn = (gravity * sine - cosine * push) /
                      (half_length * (4.0 / 3 - pole_mass * cosine * cosine / mass));
  const Tensor drive = push - pole_mass * half_length * turn * cosine / mass;
  return carts + seconds * snell::stack({speed, drive, spin, turn}, 1);
}

inline Tensor has_failed(const Tensor& carts) {
  return (abs(select(carts, 1, 0)) > 2.4) |
         (abs(select(carts, 1, 2)) > 12 * std::numbers::pi / 180);
}

inline Tensor start(const snell::Dim& count, const Tensor& seed, const Tensor& counter) {
  return snell::rand({count, 4}, seed, counter) * 0.1 - 0.05;
}

}  // namespace cartpole
