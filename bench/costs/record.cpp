// Graphs are planned and compiled side by side, and their kernels are timed one at a time.
#include <fmt/ranges.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "costs.hpp"
#include "runtime/executable.hpp"
#include "runtime/system.hpp"
#include "search/moves.hpp"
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
    Target target = backend_.target();
    target.dots.digits = 2;  // As language models run by default.
    Space space(target);
    const Plan plan =
        make_plan(Graph::load(file), [&](const Kernel& kernel) { return space.cost(kernel); });
    std::map<Hash, double> shares;
    double total = 0;
    for (const Step& step : plan.steps) {
      for (const auto& kernel : step.at_load ? decltype(step.kernels)() : step.kernels) {
        shares[kernel->hash] += space.cost(*kernel);
        total += space.cost(*kernel);
      }
    }
    for (const Step& step : plan.steps) {
      for (const auto& kernel : step.kernels) {
        if (std::exchange(shares[kernel->hash], 0) < total / 20) continue;
        // Integers could be indices or bounds, for which noise will not do. Weights are neither.
        const auto takes_noise = [](const Param& x) { return is_float(x.type) || x.constant; };
        if (std::ranges::all_of(kernel->params, takes_noise) &&
            !any_part(kernel->root, [](const Term& t) { return !t->loaded.empty(); }))
          add_kernel(file.stem(), space, {{kernel}}, plan.signature.typical_symbols());
      }
    }
  }

 private:
  /// The first choice, the other ends of descents, the best of other forms, and neighbours of
  /// those.
  std::vector<Candidate> candidates(Space& space, const Step& step) const {
    std::vector<Candidate> list = {space.first(step)}, others = space.alternatives(step);
    const auto estimate = [&](const Candidate& x) { return space.estimate(step, x); };
    std::set<std::string> names = {space.print(step, list[0])};
    const auto add = [&](const Candidate& x, double factor) {
      if (estimate(x) < factor * estimate(list[0]) && names.insert(space.print(step, x)).second)
        list.push_back(x);
    };
    const Form& form = space.form(*step.kernels[0], list[0][0]);
    for (size_t stage = 0; stage < form.stages.size() && !list[0][0].stages[0].hosted; stage++) {
      const Nest nest(form, stage);
      if (snell::estimate(nest, list[0][0].stages[stage], space.target()) < estimate(list[0]) / 3)
        continue;
      for (const Schedule& start :
           starting_schedules(nest, space.target(), true, Launching::Plain)) {
        Candidate other = list[0];
        other[0].stages[stage] = descend(nest, space.target(), start);
        if (list.size() < count_ / 2) add(other, 1.6);
      }
    }
    std::ranges::stable_sort(others, {}, estimate);
    std::set<size_t> forms = {list[0][0].form};
    for (const Candidate& other : others) {
      if (list.size() < count_ * 2 / 3 && forms.insert(other[0].form).second) add(other, 2);
    }
    Random random(1);
    for (size_t tries = 0; tries < 10 * count_ && list.size() < count_; tries++)
      add(space.mutate(step, list[draw(random, list.size())], 3, random), 1.4);
    return list;
  }

  void add_kernel(const std::string& graph, Space& space, const Step& step,
                  const std::vector<int64_t>& symbols) {
    const Target& target = space.target();
    const Kernel& kernel = *step.kernels[0];
    for (const Candidate& candidate : candidates(space, step)) {
      if (watch_.seconds() > seconds_) return;
      const Form& form = space.form(kernel, candidate[0]);
      std::string counts;
      double launching = space.estimate(step, candidate);
      for (size_t stage = 0; stage < form.stages.size(); stage++) {
        const Nest nest(form, stage);
        const Usage usage = count_usage(lower(nest, candidate[0].stages[stage], target), target);
        counts += fmt::format("\t{:.5g}", fmt::join(std::bit_cast<UsageNumbers>(usage), "\t"));
        launching -= estimate(usage, weights_for(target, usage.is_in_stream()), target);
      }
      Step alone = step;
      alone.slots.resize(kernel.params.size());
      const Draft draft = space.draft(alone, candidate);
      std::vector<std::string> binaries;
      for (const Source& launch : draft.launches) binaries.push_back(binary_of(launch.text));

      const std::scoped_lock lock(device_);
      const double seconds = time(kernel, draft.load(backend_, binaries), symbols);
      fmt::print("{}\t{}\t{}\t{:.4g}\t{:.4g}{}\n", graph, hex(kernel.hash).substr(0, 8),
                 space.print(step, candidate), seconds, launching, counts);
      std::fflush(stdout);
    }
  }

  /// A kernel's candidates have many launches in common.
  std::string binary_of(const std::string& text) {
    thread_local std::map<Hash, std::string> known;
    std::string& binary = known[hash_text(text)];
    if (binary.empty()) binary = backend_.compile(text);
    return binary;
  }

  double time(const Kernel& kernel, const Routine& routine, const std::vector<int64_t>& symbols) {
    std::set<size_t> written;
    for (const Term& store : kernel.root->operands) written.insert(store->id);
    const auto batch = [&](int count) {
      std::vector<Call> calls;
      for (int run = 0; run < count; run++) {
        std::vector<uint64_t> arguments;
        for (const Param& param : kernel.params) {
          Noise& memory = written.contains(arguments.size()) ? results_
                          : size_of(param.type) > 2          ? wide_
                                                             : halves_;
          arguments.push_back(memory.take(bytes_of(param, symbols)));
        }
        for (const Param& param : routine.temporaries)
          arguments.push_back(temporaries_.take(bytes_of(param, symbols)));
        arguments.insert(arguments.end(), symbols.begin(), symbols.end());
        for (const Routine::Launch& launch : routine.launches)
          calls.push_back({launch.function, launch.source.grid(symbols), arguments});
      }
      return backend_.record(std::move(calls));
    };
    // A batch is long enough to hide the timer.
    const int count = static_cast<int>(std::clamp(3e-4 / batch(1)->run(true), 1.0, 32.0));
    double least = INFINITY;
    for (int run = 0; run < 2; run++) least = std::min(least, batch(count)->run(true) / count);
    return least;
  }

  Backend& backend_;
  size_t count_;
  double seconds_;
  Stopwatch watch_;
  std::mutex device_;
  size_t each_ = std::min(backend_.free_bytes() / 8, size_t{16} << 30);
  Noise halves_{backend_, each_, false}, wide_{backend_, each_, true},
      results_{backend_, each_, true}, temporaries_{backend_, each_, true};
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
