#include "search/trial.hpp"

#include <algorithm>
#include <cmath>
#include <future>

#include "graph/base.hpp"

namespace snell {

using Use = Operand::Use;

Bench::Bench(Backend& backend, Setup setup, Stopwatch& idle)
    : backend_(backend), setup_(std::move(setup)), idle_(idle) {
  double cold_bytes = 1;
  for (const Operand& operand : setup_.operands)
    cold_bytes += operand.use == Use::ReadCold ? static_cast<double>(operand.bytes()) : 0;
  // By the time that a copy is used again, the others have pushed it out of the cache.
  const double cold_copies =
      std::min(std::ceil(3 * backend.target().cache_bytes / cold_bytes), 128.0);
  for (const Operand& operand : setup_.operands) {
    for (auto& copy : copies_.emplace_back(
             operand.use == Use::ReadCold ? static_cast<size_t>(cold_copies) : 1)) {
      copy = backend.allocate(operand.bytes());
      fill(copy.get(), operand.pattern, operand.bytes());
    }
  }
}

void Bench::fill(void* memory, const std::string& pattern, size_t bytes) {
  backend_.copy(memory, pattern.data(), std::min(pattern.size(), bytes));
  for (size_t done = pattern.size(); done < bytes; done *= 2)
    backend_.copy(static_cast<char*>(memory) + done, memory, std::min(done, bytes - done));
}

std::vector<Call> Bench::calls(const std::vector<Call>& launches, size_t round) const {
  std::vector<Call> list = launches;
  for (Call& call : list) {
    for (const auto& copies : copies_)
      call.arguments.push_back(reinterpret_cast<uintptr_t>(copies[round % copies.size()].get()));
    for (const auto& memory : temporaries_)
      call.arguments.push_back(reinterpret_cast<uintptr_t>(memory.get()));
    call.arguments.insert(call.arguments.end(), setup_.symbols.begin(), setup_.symbols.end());
  }
  return list;
}

Scalar Bench::read(size_t operand, int64_t index) {
  const DType type = setup_.operands[operand].type;
  uint64_t bits = 0;
  backend_.copy(&bits, static_cast<char*>(copies_[operand][0].get()) + index * size_of(type),
                size_of(type));
  return read_element(type, &bits, 0);
}

std::string Bench::excerpt(size_t operand, size_t most_bytes) {
  constexpr size_t most_pieces = 256;
  const size_t size = setup_.operands[operand].bytes();
  const size_t pieces = size <= most_bytes ? 1 : most_pieces;
  const size_t piece = std::min(size, most_bytes) / pieces;
  std::string bytes(pieces * piece, '\0');
  for (size_t i = 0; i < pieces && piece > 0; i++) {
    const size_t place = i == 0 ? 0 : (size - piece) * i / (pieces - 1);
    backend_.copy(&bytes[i * piece], static_cast<char*>(copies_[operand][0].get()) + place, piece);
  }
  return bytes;
}

/// Runs twice over different garbage. An element that was not written shows as a difference.
std::vector<Scalar> Bench::check(Batch& once, bool is_near_best) {
  constexpr size_t quickly_compared = 1 << 20, most_compared = 1 << 26;
  std::array<std::vector<std::string>, 2> written;
  for (const int pass : {0, 1}) {
    for (size_t i = 0; i < copies_.size(); i++) {
      const Operand& operand = setup_.operands[i];
      if (operand.use == Use::Filled)
        fill(copies_[i][0].get(), std::string(1 << 16, pass == 0 ? '\x55' : '\xff'),
             operand.bytes());
      if (operand.use == Use::Updated) fill(copies_[i][0].get(), operand.pattern, operand.bytes());
    }
    once.run();
    for (size_t i = 0; i < copies_.size(); i++) {
      const Operand& operand = setup_.operands[i];
      const bool compared =
          operand.use == Use::Filled && (is_near_best || operand.bytes() <= quickly_compared);
      written[pass].push_back(compared ? excerpt(i, most_compared) : "");
    }
  }
  if (written[0] != written[1]) fail("it leaves an element unwritten, or two runs differ");
  std::vector<Scalar> probed;
  for (size_t i = 0; i < copies_.size(); i++) {
    const Operand& operand = setup_.operands[i];
    const std::string& bytes = written[0][i];
    for (const int64_t index : operand.probes) {
      probed.push_back(bytes.size() < operand.bytes()
                           ? read(i, index)
                           : read_element(operand.type, bytes.data(), index));
    }
  }
  return probed;
}

void Bench::probe(Batch& once, const Setup& data, std::vector<Scalar>& probed) {
  for (size_t i = 0; i < copies_.size(); i++) {
    const Operand &given = data.operands.at(i), &own = setup_.operands[i];
    if (!given.pattern.empty() || own.use == Use::Updated)
      fill(copies_[i][0].get(), (given.pattern.empty() ? own : given).pattern, own.bytes());
  }
  once.run();
  for (size_t i = 0; i < copies_.size(); i++) {
    const Operand &given = data.operands[i], &own = setup_.operands[i];
    for (const int64_t index : given.probes) probed.push_back(read(i, index));
    if (!given.pattern.empty()) fill(copies_[i][0].get(), own.pattern, own.bytes());
  }
}

double Bench::time(const std::vector<Call>& launches, double once, double to_beat) {
  const Target& target = backend_.target();
  // Long enough to hide the timer, and to read more than the cache holds.
  const double span = std::max(300e-6, 4 * target.cache_bytes / target.bandwidth);
  const auto rounds = static_cast<size_t>(
      std::clamp(span / std::min(once, to_beat), 1.0, once > 50 * to_beat ? 1.0 : 128.0));
  std::vector<Call> all;
  for (size_t round = 0; round < rounds; round++)
    std::ranges::move(calls(launches, round), std::back_inserter(all));
  std::unique_ptr<Batch> batch = backend_.record(std::move(all));
  std::vector<double> times;
  const auto is_close = [&] { return times.size() < 2 || times[0] < near_best * to_beat; };
  while (times.size() < (once > 0.1 ? 2 : 9) && is_close()) {
    times.push_back(batch->run(true) / static_cast<double>(rounds));
    std::ranges::sort(times);
  }
  if (target.slows_when_idle && once < 0.01) last_timed_ = std::move(batch);
  idle_ = {};
  return times[times.size() / 3];
}

/// Some drivers compile while they load, and the idle GPU then lowers its clocks. So the previous
/// trial is rerun until loading ends.
std::vector<Call> Bench::load(const Trial& trial) {
  const std::unique_ptr<Batch> busy = std::move(last_timed_);
  const double idle_before = idle_.seconds();
  const Stopwatch watch;
  auto loading = std::async(busy ? std::launch::async : std::launch::deferred, [&] {
    std::vector<Call> launches;
    for (const Trial::Launch& launch : trial.launches) {
      if (launch.grid.jobs > 0) launches.push_back({backend_.load(launch.binary), launch.grid});
    }
    return launches;
  });
  while (loading.wait_for(std::chrono::seconds(0)) == std::future_status::timeout) busy->run();
  if (busy && watch.seconds() > idle_before) idle_ = {};
  return loading.get();
}

Outcome Bench::run(const Trial& trial) {
  const std::vector<Call> launches = load(trial);
  temporaries_.clear();
  for (const size_t bytes : trial.temporaries) temporaries_.push_back(backend_.allocate(bytes));
  int stack_bytes = 0;
  for (const Call& launch : launches)
    stack_bytes = std::max(stack_bytes, launch.function->stack_bytes);
  if (stack_bytes > trial.most_stack_bytes) return {.stack_bytes = stack_bytes};
  const std::unique_ptr<Batch> once = backend_.record(calls(launches, 0));
  if (!trial.other_data.empty()) {
    Outcome outcome{.stack_bytes = stack_bytes};
    for (const Setup& data : trial.other_data) probe(*once, data, outcome.probed);
    return outcome;
  }
  once->run();
  // Under Vulkan, an H200 that has been idle runs at a third of its speed for 0.4 s.
  const double warming = backend_.target().slows_when_idle ? std::min(idle_.seconds(), 0.5) : 0;
  for (const Stopwatch watch; watch.seconds() < warming;) time(launches, once->run(true), INFINITY);
  const double seconds = time(launches, once->run(true), trial.to_beat);
  return {seconds, check(*once, seconds < near_best * trial.to_beat), stack_bytes};
}

}  // namespace snell
