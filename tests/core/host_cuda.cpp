#include "host_cuda.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "backends/cpu/cpu.hpp"
#include "backends/prelude/preludes.hpp"
#include "graph/scalar.hpp"
#include "host_matrix_unit.hpp"
#include "runtime/system.hpp"
#include "thread_block.hpp"

namespace snell {
namespace {

constexpr int most_shared_bytes = 227 << 10;

/// The thread sanitiser's instrumentation calls a function before each access; its library is not
/// linked. Without optimisation, a return address identifies a place in the source.
const std::vector<std::string> kernel_options = {
    "-O0", "-ffp-contract=off", "-fsanitize=thread", "-fvisibility=hidden", "-nostdlib", "-lm"};

/// In place of nvidia.inc. `Hardware` matches the class of that name below.
constexpr const char* wrappers = R"(
#define ROLLED
#define UNCHECKED __attribute__((no_sanitize("thread")))
struct MatrixUnit;
struct Hardware {
  virtual void access(const void* address, u64 bytes, u64 alignment, bool writes) = 0;
  virtual void access_atomically(const void* address, u64 bytes) = 0;
  virtual void barrier(const void* site) = 0;
  virtual u32 shuffle_xor(u32 x, int distance, const void* site) = 0;
  virtual int thread() = 0;
  virtual void wait() = 0;
  virtual void count_arrival(u32* count) = 0;
  virtual void see_arrivals(u32 count) = 0;
  virtual char* shared_memory(u64 bytes, int most_threads) = 0;
  virtual char* dynamic_shared_memory(int most_threads) = 0;
  virtual MatrixUnit* matrix_unit() = 0;
  virtual f32 from_f16(u16 x) = 0;
  virtual u16 to_half(f32 x, bool brain) = 0;
};
static Hardware* hardware;

#define HOOK(name, size, alignment, writes, ...) \
  UNCHECKED void __tsan_##name(void* at, ##__VA_ARGS__) { hardware->access(at, size, alignment, writes); }
#define HOOKS(size)                                                                  \
  HOOK(read##size, size, size, false) HOOK(unaligned_read##size, size, size, false) \
  HOOK(write##size, size, size, true) HOOK(unaligned_write##size, size, size, true)
#define LIBM(name, ...) f64 name(f64, ##__VA_ARGS__); f32 name##f(f32, ##__VA_ARGS__);
extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK(read_range, bytes, 1, false, long bytes) HOOK(write_range, bytes, 1, true, long bytes)
UNCHECKED void __tsan_init() {}
UNCHECKED void __tsan_func_entry(void*) {}
UNCHECKED void __tsan_func_exit(void*) {}
LIBM(sin) LIBM(cos) LIBM(tanh) LIBM(log2) LIBM(exp2) LIBM(sqrt) LIBM(floor) LIBM(rint) LIBM(fabs)
f64 fmod(f64, f64), fma(f64, f64, f64);
f32 fmodf(f32, f32), fmaf(f32, f32, f32);
}
FUNCTION f64 rsqrt(f64 x) { return 1 / sqrt(x); }
FUNCTION f32 rsqrtf(f32 x) { return 1 / sqrtf(x); }

template <class T> FUNCTION T* pointer(u64 address) { return reinterpret_cast<T*>(address); }
UNCHECKED FUNCTION void barrier() { hardware->barrier(__builtin_return_address(0)); }
UNCHECKED FUNCTION u32 shuffle_xor(u32 x, int distance) { return hardware->shuffle_xor(x, distance, __builtin_return_address(1)); }
template <class T> UNCHECKED FUNCTION T atomic_load(T* at) { hardware->access_atomically(at, sizeof(T)); return *at; }
template <class T> UNCHECKED FUNCTION void atomic_max(T* at, T x) { if (atomic_load(at) < x) *at = x; }
template <class T> UNCHECKED FUNCTION void atomic_min(T* at, T x) { if (atomic_load(at) > x) *at = x; }
FUNCTION u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    const u32 byte = (u64(b) << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255;
    result |= (selector >> 4 * i & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}
UNCHECKED FUNCTION int own_lane() { return hardware->thread() % 32; }
FUNCTION u32 from_lane(u32 x, int lane) { return shuffle_xor(x, own_lane() ^ lane); }
FUNCTION f64 from_lane(f64 x, int lane) {
  const u64 bits = __builtin_bit_cast(u64, x), low = from_lane(u32(bits), lane);
  return __builtin_bit_cast(f64, u64(from_lane(u32(bits >> 32), lane)) << 32 | low);
}
UNCHECKED FUNCTION void wait_for_earlier_launches() { hardware->wait(); }
FUNCTION void load_streaming(u32* to, const void* from) {
  for (int i = 0; i < 4; i++) to[i] = static_cast<const u32*>(from)[i];
}
FUNCTION bool store_at_once(void*, const u32*) { return false; }

UNCHECKED FUNCTION f32 from_f16(f16 x) { return hardware->from_f16(x); }
UNCHECKED FUNCTION f16 to_f16(f32 x) { return hardware->to_half(x, false); }
UNCHECKED FUNCTION bf16 to_bf16(f32 x) { return hardware->to_half(x, true); }
FUNCTION f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }
FUNCTION f32 quick_recip(f32 x) { return flushed(1 / flushed(x)); }
FUNCTION f32 quick_tanh(f32 x) { return tanhf(x); }
FUNCTION f32 quick_exp2(f32 x) { return flushed(exp2f(x)); }
FUNCTION f32 op_exp2(f32 x) { return exp2f(x); }

#define ENTRY(threads, shared_bytes) ENTRY_WITH(hardware->shared_memory(shared_bytes, threads))
#define ENTRY_FOR(jobs, threads, shared_bytes) ENTRY(threads, shared_bytes)
#define ENTRY_WITH(shared)                                                                 \
  extern "C" UNCHECKED __attribute__((visibility("default"))) void snell_kernel(           \
      Hardware* given, const u64* launch, i64 job, i32 thread) {                           \
    hardware = given;                                                                      \
    Arguments arguments;                                                                   \
    __builtin_memcpy(&arguments, launch, sizeof(arguments));                               \
    run_job(job, thread, shared, arguments);                                               \
  }
)";

/// The host moves a pack piece by piece, so its alignment is checked apart.
constexpr const char* pack_checks = R"(
template <int N, bool Streaming, class T> UNCHECKED FUNCTION Pack<T, N> load_aligned(const T* from) {
  hardware->access(from, N * sizeof(T), N * sizeof(T), false);
  return load_pack<N, Streaming>(from);
}
template <class T, class... Rest> UNCHECKED FUNCTION void store_aligned(T* to, Rest... values) {
  hardware->access(to, sizeof...(Rest) * sizeof(T), sizeof...(Rest) * sizeof(T), true);
  store_pack(to, values...);
}
#define load_pack load_aligned
#define store_pack store_aligned
)";

}  // namespace

/// What a kernel calls. It is visible outside this file so that no call is optimised away.
class Hardware {
 public:
  virtual void access(const void* address, uint64_t bytes, uint64_t alignment, bool writes) = 0;
  virtual void access_atomically(const void* address, uint64_t bytes) = 0;
  virtual void barrier(const void* site) = 0;
  virtual uint32_t shuffle_xor(uint32_t x, int distance, const void* site) = 0;
  virtual int thread() = 0;
  virtual void wait() = 0;
  virtual void count_arrival(uint32_t* count) = 0;
  virtual void see_arrivals(uint32_t count) = 0;
  virtual char* shared_memory(uint64_t bytes, int most_threads) = 0;
  virtual char* dynamic_shared_memory(int most_threads) = 0;
  virtual HostMatrixUnit* matrix_unit() = 0;
  virtual float from_f16(uint16_t x) = 0;
  virtual uint16_t to_half(float x, bool brain) = 0;

 protected:
  ~Hardware() = default;
};

namespace {

struct HostFunction : Function {
  std::shared_ptr<void> entry;
};

struct Allocation {
  std::shared_ptr<void> memory;
  /// By byte: the last job to write it, counting all the jobs that the device has run.
  std::vector<uint64_t> writers;
};

/// What one job runs on.
struct Unit {
  ThreadBlock block;
  std::unique_ptr<HostMatrixUnit> matrix_unit;
  uint64_t job = 0;  ///< In a chain, it changes with each arrival.
  uint32_t arrivals_seen = 0;
  std::array<bool, ThreadBlock::max_threads> has_waited{};
  size_t shared_bytes = 0;
  alignas(16) std::array<char, most_shared_bytes> shared{};
};

class Machine final : public Hardware {
 public:
  std::shared_ptr<void> allocate(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const size_t size = std::max<size_t>(bytes, 1);
    const std::shared_ptr<void> memory = allocate_host(size);
    allocations_[address_of(memory.get())] = {memory, std::vector<uint64_t>(size)};
    return {memory.get(), [this](void* start) {
              const std::scoped_lock lock(mutex_);
              allocations_.erase(address_of(start));
            }};
  }

  void run(const std::vector<Call>& calls) {
    const std::scoped_lock lock(mutex_);
    batch_start_ = last_job_ + 1;
    // The order of threads depends on the batch alone, so that a failure repeats.
    Dice dice(calls.size());
    // Beside a stream, a GPU's launches may be padded with idle jobs.
    const bool pads = std::ranges::any_of(calls, &Call::has_stream);
    for (Call call : calls) {
      call.grid.jobs += pads && !call.is_chain;
      launch(call, dice);
    }
  }

  void access(const void* address, uint64_t bytes, uint64_t alignment, bool writes) override {
    if (unit_->block.is_on_stack(address)) return;
    if (address_of(address) % alignment != 0) unit_->block.fault("an access is misaligned");
    if (holds(unit_->shared.data(), unit_->shared_bytes, address, bytes)) return;
    access_buffer(address, bytes, writes, !unit_->has_waited[unit_->block.thread()]);
  }

  /// All atomic accesses count as those of one job, so they race only with plain ones.
  void access_atomically(const void* address, uint64_t bytes) override {
    const uint64_t own = std::exchange(unit_->job, atomic_job());
    access(address, bytes, bytes, true);
    unit_->job = own;
  }

  void barrier(const void* site) override { unit_->block.barrier(site); }
  uint32_t shuffle_xor(uint32_t x, int distance, const void* site) override {
    return unit_->block.shuffle_xor(x, distance, site);
  }
  int thread() override { return unit_->block.thread(); }
  void wait() override { unit_->has_waited[unit_->block.thread()] = true; }

  void count_arrival(uint32_t* count) override {
    arrivals_[std::exchange(unit_->job, ++last_job_)] = (*count)++;
  }
  void see_arrivals(uint32_t count) override { unit_->arrivals_seen = count; }

  char* shared_memory(uint64_t bytes, int most_threads) override {
    if (bytes > 48 << 10) unit_->block.fault("the kernel has too much shared memory");
    if (unit_->shared_bytes == 0)
      std::memset(unit_->shared.data(), 0x7b, unit_->shared_bytes = bytes);
    return dynamic_shared_memory(most_threads);
  }
  char* dynamic_shared_memory(int most_threads) override {
    if (unit_->block.thread() >= most_threads)
      unit_->block.fault("the launch has too many threads");
    return unit_->shared.data();
  }
  HostMatrixUnit* matrix_unit() override { return unit_->matrix_unit.get(); }

  float from_f16(uint16_t x) override {
    return static_cast<float>(read_element(DType::F16, &x, 0).real());
  }
  uint16_t to_half(float x, bool brain) override {
    uint16_t half = 0;
    write_element(brain ? DType::BF16 : DType::F16, &half, 0, Scalar::from_real(x));
    return half;
  }

 private:
  static uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
  static bool holds(const void* start, size_t size, const void* address, size_t bytes) {
    return bytes <= size && address_of(address) - address_of(start) <= size - bytes;
  }

  void access_buffer(const void* address, uint64_t bytes, bool writes, bool is_early) {
    for (Allocation* allocation : reachable_) {
      if (!holds(allocation->memory.get(), allocation->writers.size(), address, bytes)) continue;
      const uint64_t offset = address_of(address) - address_of(allocation->memory.get());
      return order_access(std::span(allocation->writers).subspan(offset, bytes), writes, is_early);
    }
    unit_->block.fault(writes ? "a write is outside every buffer"
                              : "a read is outside every buffer");
  }

  void order_access(std::span<uint64_t> writers, bool writes, bool is_early) {
    for (uint64_t& writer : writers) {
      if (is_early && (writes || writer >= batch_start_))
        unit_->block.fault("memory that changes is used before the wait for earlier launches");
      if (writer >= launch_start_ && writer != unit_->job && !has_seen(writer))
        unit_->block.fault("two jobs race for one element");
      if (writes) writer = unit_->job;
    }
  }

  bool has_seen(uint64_t job) const {
    const auto found = arrivals_.find(job);
    return found != arrivals_.end() && found->second < unit_->arrivals_seen;
  }

  /// One for each launch, and for each stage of a chain.
  uint64_t atomic_job() {
    const auto [entry, is_new] = atomic_jobs_.try_emplace(unit_->arrivals_seen, last_job_ + 1);
    if (is_new) arrivals_[++last_job_] = unit_->arrivals_seen;
    return entry->second;
  }

  void launch(const Call& call, Dice& dice) {
    reachable_.clear();
    for (const uint64_t argument : call.arguments) {
      const auto after = allocations_.upper_bound(argument);
      if (after != allocations_.begin()) reachable_.push_back(&std::prev(after)->second);
    }
    std::vector<int64_t> jobs(call.grid.jobs);
    for (int64_t job = 0; job < call.grid.jobs; job++)
      std::swap(jobs[job] = job, jobs[dice.between(0, job)]);
    if (call.grid.shared_bytes > most_shared_bytes)
      throw std::runtime_error("the launch has too much shared memory");
    arguments_ = arguments_of(call, false);
    launch_start_ = ++last_job_;
    arrivals_.clear();
    atomic_jobs_.clear();
    if (call.is_chain) *reinterpret_cast<uint32_t*>(call.arguments[0]) = 0;
    const size_t together = call.is_chain ? jobs.size() : 1;
    if (units_.size() < together) units_.resize(together);
    for (size_t first = 0; first < jobs.size(); first += together) {
      std::vector<Unit*> running;
      for (size_t i = 0; i < together; i++) {
        start(units_[i], call, jobs[first + i], dice);
        running.push_back(&units_[i]);
      }
      finish(running, dice);
    }
  }

  void start(Unit& unit, const Call& call, int64_t job, Dice& dice) {
    unit.job = ++last_job_;
    unit.arrivals_seen = 0;
    unit.has_waited.fill(false);
    std::memset(unit.shared.data(), 0x7b, unit.shared_bytes = call.grid.shared_bytes);
    unit.matrix_unit = std::make_unique<HostMatrixUnit>(
        unit.block, dice,
        std::span(unit.shared).first(unit.shared_bytes > 0 ? unit.shared_bytes : 48 << 10),
        std::bind_front(&Machine::access_buffer, this),
        [&unit] { return !unit.has_waited[unit.block.thread()]; });
    const auto entry = reinterpret_cast<void (*)(Hardware*, const uint64_t*, int64_t, int)>(
        static_cast<const HostFunction&>(*call.function).entry.get());
    unit.block.start(call.grid.threads, dice,
                     [=, this](int thread) { entry(this, arguments_.data(), job, thread); });
  }

  /// Each goes as far as it can before the next has its turn.
  void finish(std::vector<Unit*> running, Dice& dice) {
    while (!running.empty()) {
      const uint64_t before = last_job_;
      const size_t ended = std::erase_if(running, [&](Unit* unit) {
        unit_ = unit;
        if (!unit->block.go_on(dice, [&](bool must) { return unit->matrix_unit->advance(must); }))
          return false;
        unit->matrix_unit->finish();
        return true;
      });
      if (ended == 0 && last_job_ == before) throw std::runtime_error("the warps are deadlocked");
    }
  }

  std::mutex mutex_;
  std::map<uintptr_t, Allocation> allocations_;
  std::vector<Allocation*> reachable_;
  std::vector<uint64_t> arguments_;
  std::deque<Unit> units_;
  Unit* unit_ = nullptr;  ///< That is running.
  uint64_t last_job_ = 0, launch_start_ = 0, batch_start_ = 0;
  std::map<uint64_t, uint32_t> arrivals_;  ///< By job: how many arrived before it.
  std::map<uint32_t, uint64_t> atomic_jobs_;
};

class HostBatch : public Batch {
 public:
  HostBatch(Machine& machine, std::vector<Call> calls)
      : machine_(machine), calls_(std::move(calls)) {}

  double run(bool) override {
    const Stopwatch watch;
    machine_.run(calls_);
    return watch.seconds();
  }

 private:
  Machine& machine_;
  std::vector<Call> calls_;
};

class HostCuda : public Backend {
 public:
  explicit HostCuda(const CudaHardware& hardware) : target_(describe_cuda(hardware)) {
    target_.kind += ", on the host";
    target_.prelude =
        fmt::format("#define FUNCTION inline\n{}{}{}{}{}{}{}{}{}{}", prelude::scalar, wrappers,
                    prelude::bytes, prelude::threads, pack_checks, host_matrix_prelude,
                    prelude::mma, prelude::rings, prelude::streams, prelude::chains);
    for (Instruction& row : target_.instructions) {
      if (row.is_asynchronous) row.define = define_host_wgmma;
    }
  }

  std::string name() const override { return "host_cuda"; }
  std::string description() const override { return target_.kind; }
  const Target& target() const override { return target_; }
  double bandwidth() override { return target_.bandwidth; }

  bool shares_host_memory() const override { return false; }
  size_t free_bytes() override { return host_free_bytes(); }
  std::shared_ptr<void> allocate(size_t bytes) override { return machine_.allocate(bytes); }
  std::shared_ptr<void> allocate_on_host(size_t bytes) override { return allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memmove(to, from, bytes); }

  std::string compiler() const override { return join(kernel_options, " "); }
  std::string compile(const std::string& source) const override {
    return compile_for_host(target_.prelude + source, kernel_options);
  }

  std::shared_ptr<const Function> load(const std::string& binary) override {
    auto function = std::make_shared<HostFunction>();
    function->entry = load_code(binary, "snell_kernel");
    return function;
  }

  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    return std::make_unique<HostBatch>(machine_, std::move(calls));
  }

 private:
  Target target_;
  Machine machine_;
};

}  // namespace
}  // namespace snell

snell::CudaHardware h200() {
  return {.name = "NVIDIA H200",
          .capability = 90,
          .multiprocessors = 132,
          .resident_threads = 2048,
          .clock_hertz = 1.98e9,
          .cache_bytes = 50 << 20,
          .bandwidth = 4.8e12,
          .shared_bytes = snell::most_shared_bytes};
}

snell::Device host_cuda() {
  // Never closed, like the real ones: buffers may outlive any other owner.
  static const auto& device = *new snell::Device(std::make_shared<snell::HostCuda>(h200()));
  return device;
}

snell::Device small_host_cuda() {
  snell::CudaHardware hardware = h200();
  hardware.multiprocessors = 3;
  static const auto& device = *new snell::Device(std::make_shared<snell::HostCuda>(hardware));
  return device;
}
