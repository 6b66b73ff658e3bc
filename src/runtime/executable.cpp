#include "runtime/executable.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>
#include <utility>

#include "runtime/library.hpp"

namespace snell {
namespace {

using SlotKind = Slot::Kind;

constexpr size_t mailbox_bytes = 4096;

/// GPU kernels load and store 16 bytes at once, so a device buffer must be aligned to that.
bool is_aligned(const Buffer& buffer) {
  return buffer.on_host() || reinterpret_cast<uintptr_t>(buffer.data()) % 16 == 0;
}

bool overlap(const Buffer& a, const Buffer& b) {
  const auto start = [](const Buffer& x) { return reinterpret_cast<uintptr_t>(x.data()); };
  return a.on_host() == b.on_host() && start(a) < start(b) + b.bytes() &&
         start(b) < start(a) + a.bytes();
}

/// Runs an external call as a launch, whose arguments are an address and a number of bytes.
struct ExternalFunction : Library::Function {
  explicit ExternalFunction(std::shared_ptr<const ExternalCall> body) : body(std::move(body)) {}
  void launch(const Call& call, void* queue) const override {
    (*body)(reinterpret_cast<void*>(call.arguments[0]), call.arguments[1], queue);
  }
  std::shared_ptr<const ExternalCall> body;
};

bool has_external_calls(const Plan& plan) {
  return std::ranges::any_of(plan.steps, [](const Step& step) { return !step.afterwards.empty(); });
}

std::vector<Call> without_external(std::vector<Call> calls) {
  std::erase_if(calls, [](const Call& call) {
    return dynamic_cast<const ExternalFunction*>(call.function.get());
  });
  return calls;
}

/// Throws if one of the run's checks failed. Otherwise returns the results, without the hidden
/// outputs.
Buffers checked(Buffers results, const Signature& signature) {
  const auto in_range = results.extract(in_range_output);
  const auto failed = results.extract(failed_check_output);
  if (in_range && !*static_cast<const bool*>(in_range.mapped().data()))
    fail("run: {}", signature.check_messages.at(failed ? failed.mapped().values<int32_t>()[0] : 0));
  return results;
}

}  // namespace

size_t bytes_of(const Param& param, std::span<const int64_t> symbols) {
  // An empty axis counts as 1, so that a clamped index always has an element to read.
  auto bytes = static_cast<double>(size_of(param.type));
  for (const int64_t size : evaluate(param.shape, symbols))
    bytes *= static_cast<double>(std::max<int64_t>(size, 1));
  if (bytes > 0x1p52)
    throw OutOfMemory(
        fmt::format("out of memory: a tensor needs {:.0f} bytes, more than any device has", bytes));
  return static_cast<size_t>(bytes);
}

Executable::Executable(Plan plan, const Device& device, std::map<Hash, Routine> routines,
                       StepRunner step_runner)
    : plan_(std::move(plan)),
      device_(device),
      backend_(*device.backend()),
      routines_(std::move(routines)),
      step_runner_(std::move(step_runner)) {
  if (has_external_calls(plan_) && !backend_.takes_external_calls())
    fail("compile: {} cannot make external calls", device.name());
  for (int id = 0; id < std::ssize(plan_.slots); id++) {
    Slot& slot = plan_.slots[id];
    if (slot.kind == SlotKind::State && !slot.data.is_on(device)) {
      fail("compile: the state '{}' must be in a buffer on {}", slot.name, device.name());
    }
    if (slot.kind == SlotKind::State || slot.kind == SlotKind::Constant)
      resident_[id] = slot.data = slot.data.to(device);
    if (slot.kind == SlotKind::Folded)
      resident_[id] = Buffer(slot.param.type, evaluate(slot.param.shape, {}), device);
  }
  run_steps_at_load();
}

void Executable::run_steps_at_load() {
  Binding binding{plan_.signature.typical_symbols(), std::vector<void*>(plan_.slots.size())};
  for (const auto& [id, buffer] : resident_) binding.outside[id] = buffer.data();
  // Only these steps' temporaries need the arena for now.
  std::vector<Step> steps = plan_.steps;
  std::erase_if(plan_.steps, [](const Step& step) { return !step.at_load; });
  bind(binding, {});
  // A program for another machine can only be saved.
  const bool runs_here = backend_.obstacle(backend_.instruction_set()).empty();
  if (runs_here) run_step_by_step(binding.symbols, addresses_);
  std::erase_if(steps, [](const Step& step) { return step.at_load; });
  steps_at_load_ = std::exchange(plan_.steps, std::move(steps));
  bound_.reset();
  std::set<int> needed;
  for (const Step& step : plan_.steps) needed.insert(step.slots.begin(), step.slots.end());
  std::erase_if(resident_, [&](const auto& entry) { return !needed.contains(entry.first); });
}

void Executable::run_step_by_step(const std::vector<int64_t>& symbols,
                                  const std::vector<void*>& addresses) {
  for_each_step(symbols, addresses, [&](const Step& step, const std::vector<Call>& calls) {
    // Launch one at a time: a kernel reads its constants before it waits for the previous launch,
    // which here may be what writes them.
    const auto launch = [&](std::span<const Call> some) {
      for (const Call& call : some) backend_.record({call})->run();
    };
    const auto kernels = [&] {
      launch(std::span(calls).first(calls.size() - step.afterwards.size()));
    };
    step_runner_ ? step_runner_({plan_, step, routines_.at(step.hash), symbols, addresses, kernels})
                 : kernels();
    launch(std::span(calls).last(step.afterwards.size()));
  });
}

Plan Executable::whole_plan() const {
  Plan whole = plan_;
  whole.steps.insert(whole.steps.begin(), steps_at_load_.begin(), steps_at_load_.end());
  return whole;
}

void Executable::check_accesses(const std::vector<int64_t>& symbols) {
  if (checked_symbols_ == symbols) return;
  for (const Access& access : plan_.signature.accesses) access.check(symbols);
  checked_symbols_ = symbols;
}

Executable::Binding Executable::binding_for(std::vector<int64_t> symbols, const Buffers& inputs,
                                            const Buffers& outputs) const {
  Binding binding{std::move(symbols), std::vector<void*>(plan_.slots.size())};
  for (const auto& [id, buffer] : resident_) binding.outside[id] = buffer.data();
  for (size_t id = 0; id < plan_.slots.size(); id++) {
    const Slot& slot = plan_.slots[id];
    const bool is_output = slot.kind == SlotKind::Output;
    if (slot.kind != SlotKind::Input && !(is_output && outputs.contains(slot.name))) continue;
    const Buffer& buffer = (is_output ? outputs : inputs).at(slot.name);
    // Copying a small host buffer costs less than recording the batch again for a new address.
    constexpr size_t small = 4096;
    if (!buffer.is_on(device_) || !is_aligned(buffer) ||
        buffer.bytes() <= (buffer.on_host() ? small : 0))
      continue;
    const auto clashes = [&](const auto& other) {
      return &other.second != &buffer && overlap(buffer, other.second);
    };
    if (std::ranges::any_of(resident_, clashes) ||
        ((is_output || is_updated(slot)) && std::ranges::any_of(inputs, clashes)))
      continue;
    binding.outside[id] = buffer.data();
  }
  return binding;
}

std::vector<Lease> Executable::leases(const Binding& binding) const {
  const auto end = static_cast<int>(plan_.steps.size());
  std::vector<Lease> list(plan_.slots.size(), {0, end, end});
  for (int at = 0; at < end; at++) {
    for (const int id : plan_.steps[at].slots) {
      const Slot& slot = plan_.slots[id];
      if (binding.outside[id]) continue;
      list[id] = {bytes_of(slot.param, binding.symbols),
                  slot.kind == SlotKind::Input ? 0 : std::min(list[id].first, at),
                  slot.kind == SlotKind::Output || is_updated(slot) ? end : at};
    }
    for (const Param& param : routines_.at(plan_.steps[at].hash).temporaries)
      list.push_back({bytes_of(param, binding.symbols), at, at});
  }
  if (chain_) list.push_back({sizeof(uint32_t), 0, end});
  return list;
}

void Executable::use_mailbox(Binding& binding, const Buffers& results) {
  for (int id = 0; id < std::ssize(plan_.slots); id++) {
    const Slot& slot = plan_.slots[id];
    if (slot.kind != SlotKind::Output) continue;
    const Buffer& result = results.at(slot.name);
    if (!result.on_host() || result.bytes() > mailbox_bytes) continue;
    const auto [entry, is_new] = mailbox_.try_emplace(id);
    const auto uses = [&](const Step& step) { return std::ranges::count(step.slots, id) > 0; };
    if (is_new && std::ranges::count_if(plan_.steps, uses) == 1 && !has_external_calls(plan_))
      entry->second = backend_.allocate_on_host(mailbox_bytes);
    if (entry->second) binding.outside[id] = entry->second.get();
  }
}

bool Executable::is_updated(const Slot& slot) const {
  return slot.kind == SlotKind::Input && plan_.signature.inputs[slot.port].updated;
}

void Executable::lay_out_scratch(const std::vector<int64_t>& symbols) {
  if (scratch_.symbols == symbols) return;
  plan_.signature.check(symbols);
  check_accesses(symbols);
  Binding binding{symbols};
  for (const Slot& slot : plan_.slots) {
    // A clamped index into an empty tensor needs something to read.
    const bool inside = slot.kind == SlotKind::Scratch ||
                        (slot.kind == SlotKind::Output && slot.port < 0) ||
                        evaluate(numel(slot.param.shape), symbols) == 0;
    binding.outside.push_back(inside ? nullptr : &binding);
  }
  scratch_.leases = leases(binding);
  scratch_.bytes = place(scratch_.leases);
  scratch_.symbols = symbols;
}

size_t Executable::scratch_bytes(const std::vector<int64_t>& symbols) {
  const std::scoped_lock lock(mutex_);
  lay_out_scratch(symbols);
  return scratch_.bytes;
}

void Executable::issue(const Invocation& given) {
  const std::scoped_lock lock(mutex_);
  lay_out_scratch(given.symbols);
  std::vector<void*> addresses;
  for (const Lease& lease : scratch_.leases)
    addresses.push_back(static_cast<char*>(given.scratch) + lease.offset);
  for (const auto& [id, buffer] : resident_) addresses[id] = buffer.data();
  for (size_t id = 0; id < plan_.slots.size(); id++) {
    const Slot& slot = plan_.slots[id];
    if (slot.kind != SlotKind::Input && slot.kind != SlotKind::Output) continue;
    const std::vector<void*>& ports = slot.kind == SlotKind::Input ? given.inputs : given.outputs;
    if (slot.port >= std::ssize(ports)) fail("issue: there is no address for '{}'", slot.name);
    void* address = slot.port >= 0                 ? ports[slot.port]
                    : slot.name == in_range_output ? given.in_range
                                                   : given.failed_check;
    if (address && (slot.port < 0 || scratch_.leases[id].bytes == 0)) addresses[id] = address;
  }
  if (step_runner_ && backend_.finish(given.stream))
    return run_step_by_step(given.symbols, addresses);
  backend_.issue(all_calls(given.symbols, addresses), given);
}

void Executable::bind(Binding binding, const Buffers& inputs) {
  if (binding != bound_) {
    check_accesses(binding.symbols);
    bound_.reset();
    batch_.reset();
    std::vector<Lease> list = leases(binding);
    if (const size_t bytes = place(list); bytes > arena_bytes_) {
      arena_bytes_ = 0;
      arena_.reset();
      arena_ = backend_.allocate(bytes);
      arena_bytes_ = bytes;
    }
    addresses_ = binding.outside;
    addresses_.resize(list.size());
    for (size_t i = 0; i < list.size(); i++) {
      if (!addresses_[i]) addresses_[i] = static_cast<char*>(arena_.get()) + list[i].offset;
    }
    bound_ = std::move(binding);
  }
  for (size_t id = 0; id < plan_.slots.size() && !inputs.empty(); id++) {
    if (plan_.slots[id].kind != SlotKind::Input || bound_->outside[id]) continue;
    const Buffer& given = inputs.at(plan_.slots[id].name);
    if (given.bytes() > 0)
      backend_.copy(addresses_[id], (given.is_on(device_) ? given : given.to_host()).data(),
                    given.bytes());
  }
}

void Executable::for_each_step(
    const std::vector<int64_t>& symbols, const std::vector<void*>& addresses,
    const std::function<void(const Step&, std::vector<Call>&)>& visit) const {
  std::vector<Call> calls;
  size_t temporary = plan_.slots.size();
  for (const Step& step : plan_.steps) {
    const Routine& routine = routines_.at(step.hash);
    temporary += routine.temporaries.size();
    calls.clear();
    std::vector<uint64_t> arguments;
    for (const int id : step.slots) arguments.push_back(reinterpret_cast<uintptr_t>(addresses[id]));
    for (size_t i = temporary - routine.temporaries.size(); i < temporary; i++)
      arguments.push_back(reinterpret_cast<uintptr_t>(addresses[i]));
    arguments.insert(arguments.end(), symbols.begin(), symbols.end());
    for (const Routine::Launch& launch : routine.launches) {
      Grid grid = launch.source.grid(symbols);
      if (grid.jobs > 0) calls.push_back({launch.function, std::move(grid), arguments});
    }
    for (const auto& [id, body] : step.afterwards) {
      const Param& param = plan_.slots[id].param;
      const size_t bytes = evaluate(numel(param.shape), symbols) * size_of(param.type);
      calls.push_back({std::make_shared<ExternalFunction>(body),
                       {},
                       {reinterpret_cast<uintptr_t>(addresses[id]), bytes}});
    }
    visit(step, calls);
  }
}

std::vector<Call> Executable::all_calls(const std::vector<int64_t>& symbols,
                                        const std::vector<void*>& addresses) const {
  if (chain_) {
    ChainTable table(*chain_, symbols, addresses.back());
    for_each_step(symbols, addresses, [&](const Step& step, std::vector<Call>& calls) {
      table.add(step.hash, std::move(calls), !step.afterwards.empty());
    });
    return table.finish();
  }
  std::vector<Call> all;
  for_each_step(symbols, addresses, [&](const Step&, std::vector<Call>& calls) {
    std::ranges::move(calls, std::back_inserter(all));
  });
  return all;
}

/// Null if there is nothing to run.
Batch* Executable::batch() {
  if (batch_) return batch_.get();
  std::vector<Call> calls = all_calls(bound_->symbols, addresses_);
  if (!calls.empty()) batch_ = backend_.record(std::move(calls));
  return batch_.get();
}

Buffers Executable::results_for(const std::vector<int64_t>& symbols, const Buffers& outputs) const {
  Buffers results;
  for (const Slot& slot : plan_.slots) {
    if (slot.kind != SlotKind::Output) continue;
    const std::vector<int64_t> shape = evaluate(slot.param.shape, symbols);
    const auto given = outputs.find(slot.name);
    const Buffer& result = results[slot.name] =
        given == outputs.end() ? Buffer(slot.param.type, shape) : given->second;
    if (result.dtype() != slot.param.type || result.shape() != shape) {
      fail("run: the output '{}' is {}[{}], and its buffer is {}[{}]", slot.name,
           name_of(slot.param.type), join(shape, ", "), name_of(result.dtype()),
           join(result.shape(), ", "));
    }
  }
  for (const auto& [name, buffer] : outputs) {
    if (!results.contains(name)) fail("run: there is no output '{}'", name);
  }
  return results;
}

Buffers Executable::run(const Buffers& inputs, const Buffers& outputs) {
  const std::vector<int64_t> symbols = plan_.signature.bind(inputs);
  Buffers results = results_for(symbols, outputs);
  const std::scoped_lock lock(mutex_);
  Binding binding = binding_for(symbols, inputs, results);
  use_mailbox(binding, results);
  bind(std::move(binding), inputs);
  if (step_runner_) {
    run_step_by_step(symbols, addresses_);
  } else if (Batch* all = batch()) {
    all->run();
  }
  for (size_t id = 0; id < plan_.slots.size(); id++) {
    const Slot& slot = plan_.slots[id];
    if (slot.kind != SlotKind::Output && !is_updated(slot)) continue;
    const Buffer& result = (is_updated(slot) ? inputs : results).at(slot.name);
    if (result.bytes() == 0 || addresses_[id] == result.data()) continue;
    Backend& mover = result.on_host() ? backend_ : *result.device()->backend();
    if (bound_->outside[id]) {
      std::memcpy(result.data(), addresses_[id], result.bytes());
    } else {
      mover.copy(result.data(), addresses_[id], result.bytes());
    }
  }
  return checked(std::move(results), plan_.signature);
}

void* Executable::AsyncRun::reserve(int slot, size_t bytes, Backend& backend) {
  OnHost& own = on_host[slot];
  if (own.memory && own.bytes >= bytes) return own.memory.get();
  own.bytes = std::bit_ceil(std::max(bytes, mailbox_bytes));
  own.memory = backend.allocate_on_host(own.bytes);
  if (own.memory) return own.memory.get();
  throw OutOfMemory("out of memory: there is no more that the device can reach on the host");
}

std::shared_ptr<Executable::AsyncRun> Executable::idle_run(const std::vector<int64_t>& symbols) {
  // A few sizes often take turns, and each then keeps its recording.
  constexpr size_t most_kept = 8;
  const auto is_idle = [](const auto& run) { return run.use_count() == 1; };
  auto found = std::ranges::find_if(
      async_runs_, [&](const auto& run) { return is_idle(run) && run->symbols == symbols; });
  if (found == async_runs_.end() && async_runs_.size() >= most_kept)
    found = std::ranges::find_if(async_runs_, is_idle);
  if (found == async_runs_.end()) return async_runs_.emplace_back(std::make_shared<AsyncRun>());
  std::rotate(found, std::next(found), async_runs_.end());
  return async_runs_.back();
}

bool Executable::needs_no_copies_after(const Binding& binding, const Buffers& inputs) const {
  for (size_t id = 0; id < plan_.slots.size(); id++) {
    const Slot& slot = plan_.slots[id];
    if (binding.outside[id]) continue;
    if (slot.kind == SlotKind::Output || is_updated(slot)) return false;
    if (slot.kind == SlotKind::Input && !inputs.at(slot.name).on_host()) return false;
  }
  return true;
}

std::function<Buffers()> Executable::start(const Buffers& inputs, const Buffers& outputs) {
  if (step_runner_ || backend_.shares_host_memory() || has_external_calls(plan_)) return {};
  const std::vector<int64_t> symbols = plan_.signature.bind(inputs);
  const Buffers results = results_for(symbols, outputs);
  const std::scoped_lock lock(mutex_);
  Binding binding = binding_for(symbols, inputs, results);
  use_mailbox(binding, results);
  if (plan_.steps.empty() || !needs_no_copies_after(binding, inputs)) return {};
  bind(std::move(binding), {});

  const std::shared_ptr<AsyncRun> started = idle_run(symbols);
  AsyncRun& run = *started;
  if (run.batch) run.batch->wait();  // Its last caller may not have.
  std::vector<void*> addresses = addresses_;
  std::vector<Upload> uploads;
  std::vector<std::pair<Buffer, const void*>> mail;
  for (int id = 0; id < std::ssize(plan_.slots); id++) {
    const Slot& slot = plan_.slots[id];
    if (slot.kind == SlotKind::Output && results.at(slot.name).on_host())
      mail.emplace_back(results.at(slot.name), addresses[id] = run.reserve(id, 0, backend_));
    if (slot.kind != SlotKind::Input || bound_->outside[id]) continue;
    const Buffer& given = inputs.at(slot.name);
    if (given.bytes() == 0) continue;
    void* copy = std::memcpy(run.reserve(id, given.bytes(), backend_), given.data(), given.bytes());
    uploads.push_back({addresses[id], copy, given.bytes()});
  }
  if (!run.batch || run.symbols != symbols || run.addresses != addresses) {
    run.batch = backend_.record(all_calls(symbols, addresses));
    std::tie(run.arena, run.symbols, run.addresses) = std::tie(arena_, symbols, addresses);
  }
  run.batch->start(uploads);
  return [this, started, inputs, results, mail] {
    started->batch->wait();
    for (const auto& [result, memory] : mail) std::memcpy(result.data(), memory, result.bytes());
    return checked(results, plan_.signature);
  };
}

void Executable::replace(Hash step, Routine routine) {
  routines_[step] = std::move(routine);
  set_chain({});
}

void Executable::set_chain(std::optional<Chain> chain) {
  chain_ = std::move(chain);
  async_runs_.clear();
  scratch_.symbols.reset();
  bound_.reset();
}

void Executable::trace(const Buffers& inputs,
                       const std::function<void(const Step&, const std::vector<void*>&)>& visit) {
  bind(binding_for(inputs), inputs);
  const std::vector<int64_t> symbols = bound_->symbols;
  for_each_step(symbols, addresses_, [&](const Step& step, const std::vector<Call>& calls) {
    visit(step, addresses_);
    if (std::vector<Call> own = without_external(calls); !own.empty())
      backend_.record(std::move(own))->run();
  });
}

std::vector<double> Executable::time_steps(const Buffers& inputs) {
  const std::scoped_lock lock(mutex_);
  bind(binding_for(inputs), inputs);
  std::vector<double> seconds;
  for_each_step(bound_->symbols, addresses_, [&](const Step&, const std::vector<Call>& calls) {
    std::vector<Call> own = without_external(calls);
    seconds.push_back(own.empty() ? 0 : backend_.record(std::move(own))->run(true));
  });
  return seconds;
}

void Executable::free_arena() {
  const std::scoped_lock lock(mutex_);
  bound_.reset();
  batch_.reset();
  async_runs_.clear();
  arena_.reset();
  arena_bytes_ = 0;
}

double Executable::time(std::span<const Buffers> inputs) {
  const std::scoped_lock lock(mutex_);
  if (inputs.size() == 1 && !has_external_calls(plan_)) {
    bind(binding_for(inputs[0]), inputs[0]);
    return batch() ? batch()->run(true) : 0;
  }
  std::vector<Call> calls;
  // Keeps each run's arena alive: the next `bind` may replace it.
  std::vector<std::shared_ptr<void>> arenas;
  for (const Buffers& one : inputs) {
    Binding binding = binding_for(one);
    for (size_t id = 0; id < plan_.slots.size(); id++) {
      if (plan_.slots[id].kind != SlotKind::Input || binding.outside[id]) continue;
      // An input in the arena must not be overwritten by the next run's.
      bound_.reset();
      arena_bytes_ = 0;
    }
    bind(std::move(binding), one);
    arenas.push_back(arena_);
    std::ranges::move(without_external(all_calls(bound_->symbols, addresses_)),
                      std::back_inserter(calls));
  }
  return calls.empty() ? 0 : backend_.record(std::move(calls))->run(true);
}

}  // namespace snell
