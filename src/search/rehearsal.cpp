#include "search/rehearsal.hpp"

namespace snell {

Rehearsal::Rehearsal(Executable& executable, Backend& backend, Buffers examples)
    : executable_(executable), backend_(backend), inputs_(std::move(examples)) {
  const Signature& signature = executable.plan().signature;
  for (const Signature::Port& port : signature.inputs) {
    if (!inputs_.contains(port.name))
      inputs_[port.name] = Buffer(port.type, evaluate(port.shape, signature.typical_symbols()));
  }
  for (const Slot& slot : executable.plan().slots) {
    if (slot.kind != Slot::Kind::State || slot.data.bytes() == 0) continue;
    const auto holder = slot.data.device();
    const bool has_room =
        holder && holder->free_bytes() > 8 * slot.data.bytes() + (size_t{4} << 30);
    const Buffer copy = has_room ? Buffer(slot.data.dtype(), slot.data.shape(), *holder)
                                 : Buffer(slot.data.dtype(), slot.data.shape());
    backend.copy(copy.data(), slot.data.data(), copy.bytes());
    saved_.emplace_back(slot.data, copy);
  }
}

Rehearsal::~Rehearsal() {
  try {
    restore(SIZE_MAX);
  } catch (const Error& error) {
    warn(fmt::format("the state could not be restored after the search: {}", error.what()));
  }
}

void Rehearsal::restore(size_t most_bytes) {
  for (const auto& [state, copy] : saved_) {
    if (copy.bytes() <= most_bytes) backend_.copy(state.data(), copy.data(), copy.bytes());
  }
}

double Rehearsal::time() {
  restore(1 << 16);
  return executable_.time({&inputs_, 1});
}

}  // namespace snell
