#include "search/compiler_pool.hpp"

namespace snell {

CompilerPool::CompilerPool(const Backend& backend) {
  constexpr int most_builders = 32;
  for (int core = 0; core < std::min(host_cores(), most_builders); core++)
    builders_.emplace_back(backend, 0);
}

void CompilerPool::submit(const Draft& draft) {
  for (const Source& launch : draft.launches) {
    if (built_.try_emplace(hash_text(launch.text)).second) waiting_.push_back(launch.text);
  }
}

bool CompilerPool::poll() {
  bool working = false;
  for (auto& [worker, building] : builders_) {
    try {
      if (worker.busy()) built_[building] = worker.poll(0);
    } catch (const Error& error) {
      built_[building] = "";
      if (debug_level() >= 3) fmt::print(stderr, "{}\n", error.what());
    }
    if (!worker.busy() && !waiting_.empty()) {
      building = hash_text(waiting_.front());
      worker.compile(waiting_.front());
      waiting_.pop_front();
    }
    working |= worker.busy();
  }
  return working;
}

std::optional<std::vector<std::string>> CompilerPool::binaries(const Draft& draft) const {
  std::vector<std::string> list;
  for (const Source& launch : draft.launches) {
    const std::optional<std::string>& binary = built_.at(hash_text(launch.text));
    if (!binary) return std::nullopt;
    list.push_back(*binary);
  }
  return list;
}

}  // namespace snell
