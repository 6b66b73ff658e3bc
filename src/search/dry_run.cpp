#include "search/dry_run.hpp"

namespace snell {

DryRun::DryRun(const Plan& plan, Backend& backend, Buffers examples)
    : backend_(backend), inputs_(std::move(examples)) {
  const Signature& signature = plan.signature;
  std::vector<Buffer> updated;
  for (const Signature::Port& port : signature.inputs) {
    if (!inputs_.contains(port.name))
      inputs_[port.name] = Buffer(port.type, evaluate(port.shape, signature.typical_symbols()));
    if (port.updated) updated.push_back(inputs_.at(port.name));
  }
  for (const Slot& slot : plan.slots) {
    if (slot.kind == Slot::Kind::State) updated.push_back(slot.data);
  }
  for (const Buffer& data : updated) {
    if (data.bytes() == 0) continue;
    const auto holder = data.device();
    const bool has_room = holder && holder->free_bytes() > 8 * data.bytes() + (size_t{4} << 30);
    const Buffer copy =
        has_room ? Buffer(data.dtype(), data.shape(), *holder) : Buffer(data.dtype(), data.shape());
    backend.copy(copy.data(), data.data(), copy.bytes());
    saved_.emplace_back(data, copy);
  }
}

DryRun::~DryRun() {
  try {
    restore(SIZE_MAX);
  } catch (const Error& error) {
    warn(fmt::format("the state could not be restored after the search: {}", error.what()));
  }
}

void DryRun::restore(size_t most_bytes) {
  for (const auto& [state, copy] : saved_) {
    if (copy.bytes() <= most_bytes) backend_.copy(state.data(), copy.data(), copy.bytes());
  }
}

Buffers DryRun::run(Executable& executable) {
  restore(small_bytes);
  return executable.run(inputs_, {});
}

double DryRun::time(Executable& executable) {
  restore(small_bytes);
  return executable.time({&inputs_, 1});
}

}  // namespace snell
