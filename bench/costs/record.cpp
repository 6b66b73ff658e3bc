// Graphs are planned and compiled side by side, and their kernels are timed one at a time.
#include <fmt/ranges.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "costs.hpp"
#include "runtime/executable.hpp"
#include "runtime/system.hpp"
#include "search/space.hpp"

namespace snell {
namespace {

/// Device memory that holds ordinary floats: as halves, or as f32 if it is `wide`.
class Noise {
 public:
  Noise(Backend& backend, size_t bytes, bool wide)
      : bytes_(bytes), memory_(backend.allocate(bytes)) {
    std::vector<uint32_t> words(1000003);
    Random random(1);
    for (uint32_t& word : words)
      word = wide ? (random() & 0x80ffffff) | 0x3e000000 : (random() & 0x80ff80ff) | 0x3e003e00;
    backend.copy(memory_.get(), words.data(), 4 * words.size());
    for (size_t done = 4 * words.size(); done < bytes; done *= 2)
      backend.copy(at(done), at(0), std::min(done, bytes - done));
  }

  /// Each call gives other memory than the last, which is therefore not in the cache.
  uint64_t take(size_t bytes) {
    constexpr size_t alignment = 1024;
    if (bytes > bytes_) fail("a tensor is too large");
    if (used_ + bytes > bytes_) used_ = 0;
    return reinterpret_cast<uintptr_t>(
        at(std::exchange(used_, (used_ + bytes) / alignment * alignment + alignment)));
  }

 private:
  char* at(size_t offset) const { return static_cast<char*>(memory_.get()) + offset; }
  size_t bytes_, used_ = 0;
  std::shared_ptr<void> memory_;
};

class Recorder {
 public:
  Recorder(const Device& device, size_t count, double seconds)
      : backend_(*device.backend()), count_(count), seconds_(seconds) {}

  void add_graph(const std::filesystem::path& file) {
    Space space(backend_.target());
    const Plan plan =
        make_plan(Graph::load(file), [&](const Kernel& kernel) { return space.cost(kernel); });
    double total = 0;
    for (const Step& step : plan.steps) total += space.estimate(step, space.first(step));
    std::set<Hash> seen;
    for (const Step& step : plan.steps) {
      for (const auto& kernel : step.kernels) {
        if (step.at_load || space.cost(*kernel) < total / 20 || !seen.insert(kernel->hash).second)
          continue;
        // Integers could be indices or bounds, for which noise will not do.
        if (std::ranges::all_of(kernel->params, is_float, &Param::type))
          add_kernel(space, {{kernel}}, plan.signature.typical_symbols());
      }
    }
  }

 private:
  /// The first choice, the best of other forms, and some neighbours of those.
  std::vector<Candidate> candidates(Space& space, const Step& step) const {
    std::vector<Candidate> list = {space.first(step)}, others = space.alternatives(step);
    const auto estimate = [&](const Candidate& x) { return space.estimate(step, x); };
    std::set<std::string> names = {space.print(step, list[0])};
    const auto add = [&](const Candidate& x, double factor) {
      if (estimate(x) < factor * estimate(list[0]) && names.insert(space.print(step, x)).second)
        list.push_back(x);
    };
    std::ranges::stable_sort(others, {}, estimate);
    std::set<size_t> forms = {list[0][0].form};
    for (const Candidate& other : others) {
      if (list.size() < count_ / 2 && forms.insert(other[0].form).second) add(other, 3);
    }
    Random random(1);
    for (size_t tries = 0; tries < 10 * count_ && list.size() < count_; tries++)
      add(space.mutate(step, list[draw(random, list.size())], 3, random), 1.6);
    return list;
  }

  /// Times the longest stage of each candidate.
  void add_kernel(Space& space, const Step& step, const std::vector<int64_t>& symbols) {
    const Target& target = backend_.target();
    for (const Candidate& candidate : candidates(space, step)) {
      if (watch_.seconds() > seconds_) return;
      if (candidate[0].stages[0].hosted) continue;
      const Form& form = space.form(*step.kernels[0], candidate[0]);
      std::vector<Nest> nests;
      nests.reserve(form.stages.size());
      std::vector<double> estimates;
      for (const Schedule& schedule : candidate[0].stages) {
        const size_t stage = nests.size();
        estimates.push_back(estimate(nests.emplace_back(form, stage), schedule, target));
      }
      const size_t stage = std::ranges::max_element(estimates) - estimates.begin();
      Part part{lower(nests[stage], candidate[0].stages[stage], target)};
      for (int param = 0; param < std::ssize(form.params); param++) part.arguments.push_back(param);
      const Usage usage = count_usage(part.program, target);
      const Source source = generate({part}, static_cast<int>(form.params.size()), target);
      const std::string binary = backend_.compile(source.text);

      const std::scoped_lock lock(device_);
      const double seconds =
          time(nests[stage], {backend_.load(binary), source.grid(symbols)}, symbols);
      const double rest = space.estimate(step, candidate) - estimates[stage];
      fmt::print("{}\t{:.4g}\t{:.4g}\t{:.5g}\n", hex(step.kernels[0]->hash).substr(0, 8), seconds,
                 rest, fmt::join(std::bit_cast<UsageNumbers>(usage), "\t"));
      std::fflush(stdout);
    }
  }

  double time(const Nest& nest, const Call& launch, const std::vector<int64_t>& symbols) {
    std::set<int> written;
    for (const Term& store : nest.root->operands) written.insert(store->id);
    const auto batch = [&](int count) {
      std::vector<Call> calls(count, launch);
      for (Call& call : calls) {
        for (const Param& param : nest.params) {
          const bool is_written = written.contains(static_cast<int>(call.arguments.size()));
          Noise& memory = is_written ? results_ : size_of(param.type) > 2 ? wide_ : halves_;
          call.arguments.push_back(memory.take(bytes_of(param, symbols)));
        }
        call.arguments.insert(call.arguments.end(), symbols.begin(), symbols.end());
      }
      return backend_.record(std::move(calls));
    };
    // A batch is long enough to hide the timer.
    const int count = static_cast<int>(std::clamp(3e-4 / batch(1)->run(true), 1.0, 32.0));
    double least = INFINITY;
    for (int run = 0; run < 3; run++) least = std::min(least, batch(count)->run(true) / count);
    return least;
  }

  Backend& backend_;
  size_t count_;
  double seconds_;
  Stopwatch watch_;
  std::mutex device_;
  size_t each_ = std::min(backend_.free_bytes() / 8, size_t{12} << 30);
  Noise halves_{backend_, each_, false}, wide_{backend_, each_, true},
      results_{backend_, each_, true};
};

}  // namespace

void record(const Device& device, const std::vector<std::string>& graphs, size_t count,
            double seconds) {
  Recorder recorder(device, count, seconds);
  const Stopwatch watch;
  std::atomic<size_t> next = 0;
  // On a CPU, compiling at the same time would spoil the timing.
  std::vector<std::jthread> threads(
      device.backend()->shares_host_memory() ? 1 : std::thread::hardware_concurrency());
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (size_t i = next++; i < graphs.size() && watch.seconds() < seconds; i = next++) {
        try {
          recorder.add_graph(graphs[i]);
        } catch (const Error& error) {
          fmt::print(stderr, "{}: {}\n", graphs[i], error.what());
        }
      }
    });
  }
}

}  // namespace snell
