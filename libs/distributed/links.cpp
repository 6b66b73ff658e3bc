#include "links.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "channel.hpp"
#include "cost.hpp"
#include "snell/external.hpp"

namespace snell::distributed {

std::vector<double> gather_numbers(double own) {
  std::vector<double> all;
  for (const std::string& bytes : World().gather({reinterpret_cast<const char*>(&own), sizeof own}))
    std::memcpy(&all.emplace_back(), bytes.data(), sizeof own);
  return all;
}

double time_together(const std::function<void()>& call, const std::function<void()>& prepare) {
  constexpr int fewest = 3, most = 200;
  constexpr double enough_seconds = 0.1;
  const auto slowest_seconds = [](const std::function<void()>& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> own = std::chrono::steady_clock::now() - start;
    return std::ranges::max(gather_numbers(own.count()));
  };
  double least = INFINITY, total = 0;
  for (int round = 0; round < most && (round < fewest || total < enough_seconds); round++) {
    total += slowest_seconds(prepare);  // They also start together.
    const double seconds = slowest_seconds(call);
    least = std::min(least, seconds);
    total += seconds;
  }
  return least;
}

Link measure_link(const Device& device, const std::vector<int>& groups) {
  constexpr int sums = 8;
  const int64_t many = device.is_cpu() ? 1 << 17 : 1 << 22;
  Channel& channel = open_channel(device, groups);
  if (channel.link) return *channel.link;
  Graph graph;
  Tensor x = graph.input("x", {graph.symbol("count")});
  for (int i = 0; i < sums; i++) {
    x = external(x, [&](void* data, size_t bytes, void* stream) {
      channel.call(Collective::SumF32, 0, data, bytes, stream);
    });
  }
  const Program program = compile(graph, {.device = device});
  const auto seconds = [&](int64_t count) {
    const Buffers inputs = {{"x", Buffer(DType::F32, {count}, device)}};
    return time_together([&] { program.run(inputs); }, [] {}) / sums;
  };
  const double brief = seconds(1), longer = seconds(many);
  // Every rank must come to the same figures, and a group may be smaller than the first.
  const int members = std::max(2, static_cast<int>(gather_numbers(channel.members)[0]));
  const double bytes = static_cast<double>(many) * sizeof(float) * sum_traffic(members);
  return channel.link.emplace(brief / hops(members), bytes / std::max(longer - brief, longer / 2));
}

}  // namespace snell::distributed
