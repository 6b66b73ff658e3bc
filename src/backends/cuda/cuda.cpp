#include "backends/cuda/cuda.hpp"

#include <array>
#include <mutex>

#include "backends/cuda/driver.hpp"
#include "backends/cuda/placer.hpp"
#include "runtime/library.hpp"

#include "graph/base.hpp"

namespace snell {
namespace {

using driver::Attribute;
using driver::call;
using Handle = std::shared_ptr<void>;

constexpr int oldest_capability = 80;

/// As 1000 * major + 10 * minor.
int driver_version() {
  int version = 0;
  call("cuDriverGetVersion", &version);
  return version;
}

CudaHardware query(int device, bool as_ampere) {
  const auto get = [&](Attribute attribute) {
    int value = 0;
    call("cuDeviceGetAttribute", &value, attribute, device);
    return value;
  };
  char name[256] = {};
  call("cuDeviceGetName", &name[0], int{sizeof(name) - 1}, device);
  return {.name = name,
          .capability = 10 * get(Attribute::CapabilityMajor) + get(Attribute::CapabilityMinor),
          .multiprocessors = get(Attribute::Multiprocessors),
          .resident_threads = get(Attribute::ResidentThreads),
          .clock_hertz = 1e3 * get(Attribute::ClockKilohertz),
          .cache_bytes = 1.0 * get(Attribute::CacheBytes),
          .bandwidth = 2e3 * get(Attribute::MemoryKilohertz) * get(Attribute::MemoryBusBits) / 8,
          .shared_bytes = get(Attribute::MostSharedBytes),
          .as_ampere = as_ampere};
}

/// A device's primary context, and the one stream that everything runs on.
class Context {
 public:
  explicit Context(int device) : device_(device) {}

  /// While it lives, this thread alone uses the context.
  class Use {
   public:
    explicit Use(Context& context) : lock_(context.mutex_) {
      if (!context.handle_) call("cuDevicePrimaryCtxRetain", &context.handle_, context.device_);
      call("cuCtxPushCurrent_v2", context.handle_);
      if (!context.stream) call("cuStreamCreate", &context.stream, driver::non_blocking_stream);
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { driver::attempt("cuCtxPopCurrent_v2", &popped_); }

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    void* popped_ = nullptr;
  };

  /// Errors in `destroy` are ignored: the driver may have shut down, or a fault may be pending.
  Handle own(void* handle, const char* destroy) {
    return {handle, [this, destroy](void* owned) {
              const std::scoped_lock lock(mutex_);
              if (driver::attempt("cuCtxPushCurrent_v2", handle_) != 0) return;
              driver::attempt(destroy, owned);
              driver::attempt("cuCtxPopCurrent_v2", &owned);
            }};
  }

  void* stream = nullptr;

 private:
  int device_;
  void* handle_ = nullptr;
  std::recursive_mutex mutex_;
};

struct CudaFunction : Function {
  Handle module;
  void* entry = nullptr;
  int declared_bytes = 0;  ///< The kernel's static shared memory.
  /// Its limit on dynamic shared memory. The context's mutex guards it.
  mutable int shared_limit = 0;
};

void launch_all(const std::vector<Call>& calls, const CudaHardware& hardware, void* stream) {
  static const bool starts_early = driver_version() >= 12030;
  Placer placer(hardware.multiprocessors, std::ranges::any_of(calls, &Call::has_stream));
  for (const Call& launch : calls) {
    if (const auto* other = dynamic_cast<const Library::Function*>(launch.function.get())) {
      other->launch(launch, stream);
      placer.lose_track();
      continue;
    }
    const auto& function = static_cast<const CudaFunction&>(*launch.function);
    const auto [jobs, shared, waits] =
        launch.is_chain ? Placer::Launch{launch.grid.jobs, launch.grid.shared_bytes, true}
                        : placer.place(launch.grid, function.declared_bytes);
    if (launch.is_chain) {
      call("cuMemsetD32Async", launch.arguments[0], 0U, size_t{1}, stream);
      placer.lose_track();
    }
    if (shared > function.shared_limit) {
      call("cuFuncSetAttribute", function.entry, driver::dynamic_shared_limit,
           function.shared_limit = shared);
    }
    const driver::Launch config{
        {static_cast<unsigned>(jobs), 1, 1},
        {static_cast<unsigned>(launch.grid.threads), 1, 1},
        static_cast<unsigned>(shared),
        stream,
        launch.is_chain ? &driver::all_at_once : &driver::early_start,
        launch.is_chain || (starts_early && hardware.capability >= 90 && !waits)};
    std::vector<uint64_t> words = arguments_of(launch, hardware.has_copy_engine());
    void* arguments = words.data();
    call("cuLaunchKernelEx", &config, function.entry, &arguments, nullptr);
  }
}

class CudaGraph : public Batch {
 public:
  CudaGraph(Context& context, std::vector<Call> calls, const CudaHardware& hardware)
      : context_(context), calls_(std::move(calls)) {
    const Context::Use use(context);
    call("cuStreamBeginCapture_v2", context.stream, driver::relaxed_capture);
    std::exception_ptr failure;
    try {
      launch_all(calls_, hardware, context.stream);
    } catch (const Error&) {
      failure = std::current_exception();  // The capture has to end first.
    }
    void* graph = nullptr;
    const int ended = driver::attempt("cuStreamEndCapture", context.stream, &graph);
    const Handle owner = context.own(graph, "cuGraphDestroy");
    if (failure) std::rethrow_exception(failure);
    driver::check(ended, "recording a graph");
    void* executable = nullptr;
    call("cuGraphInstantiateWithFlags", &executable, graph, uint64_t{0});
    executable_ = context.own(executable, "cuGraphExecDestroy");
    call("cuGraphUpload", executable, context.stream);
  }

  ~CudaGraph() override {
    if (end_) driver::attempt("cuEventSynchronize", end_.get());
  }

  double run(bool timed) override {
    const Context::Use use(context_);
    const Handle start = timed ? mark() : nullptr;
    call("cuGraphLaunch", executable_.get(), context_.stream);
    const Handle end = timed ? mark() : nullptr;
    call("cuStreamSynchronize", context_.stream);
    float milliseconds = 0;
    if (timed) call("cuEventElapsedTime", &milliseconds, start.get(), end.get());
    return 1e-3 * milliseconds;
  }

  void start(std::span<const Upload> uploads) override {
    const Context::Use use(context_);
    for (const auto& [to, from, bytes] : uploads)
      call("cuMemcpyAsync", to, from, bytes, context_.stream);
    call("cuGraphLaunch", executable_.get(), context_.stream);
    end_ = mark(driver::untimed_event);
  }

  void wait() override {
    const Context::Use use(context_);
    if (end_) call("cuEventSynchronize", end_.get());
  }

 private:
  Handle mark(unsigned flags = 0) {
    void* event = nullptr;
    call("cuEventCreate", &event, flags);
    Handle owner = context_.own(event, "cuEventDestroy_v2");
    call("cuEventRecord", event, context_.stream);
    return owner;
  }

  Context& context_;
  std::vector<Call> calls_;
  Handle executable_, end_;
};

class Cuda : public Backend {
 public:
  Cuda(int ordinal, bool as_ampere)
      : ordinal_(ordinal),
        hardware_(query(ordinal, as_ampere)),
        target_(describe_cuda(hardware_)),
        context_(ordinal) {
    if (hardware_.capability < oldest_capability)
      fail("{} is sm_{}, and Snell needs sm_{} or newer", hardware_.name, hardware_.capability,
           oldest_capability);
    if (auto cublas = find_cublas(driver_version() / 1000)) libraries_.push_back(std::move(cublas));
  }

  std::string name() const override { return fmt::format("cuda:{}", ordinal_); }
  std::string description() const override { return hardware_.name; }
  const Target& target() const override { return target_; }
  double bandwidth() override { return hardware_.bandwidth; }
  Libraries libraries() const override { return libraries_; }
  bool takes_external_calls() const override { return true; }
  std::string instruction_set() const override { return hardware_.instruction_set(); }
  bool shares_host_memory() const override { return false; }

  size_t free_bytes() override {
    const Context::Use use(context_);
    size_t free = 0;
    size_t total = 0;
    call("cuMemGetInfo_v2", &free, &total);
    return free;
  }

  Handle allocate(size_t bytes) override {
    const Context::Use use(context_);
    const size_t padded = std::max<size_t>(bytes, 64);
    void* memory = nullptr;
    const int status = driver::attempt("cuMemAlloc_v2", &memory, padded);
    if (status == driver::out_of_memory) {
      throw OutOfMemory(fmt::format("out of memory on {}: {} bytes are needed and {} are free",
                                    name(), bytes, free_bytes()));
    }
    driver::check(status, "cuMemAlloc");
    Handle owner = context_.own(memory, "cuMemFree_v2");
    call("cuMemsetD8Async", memory, uint8_t{0}, padded, context_.stream);
    return owner;
  }

  Handle allocate_on_host(size_t bytes) override {
    const Context::Use use(context_);
    void* memory = nullptr;
    const bool failed = driver::attempt("cuMemAllocHost_v2", &memory, bytes) != 0;
    return failed ? nullptr : context_.own(memory, "cuMemFreeHost");
  }

  void copy(void* to, const void* from, size_t bytes) override {
    const Context::Use use(context_);
    call("cuMemcpyAsync", to, from, bytes, context_.stream);
    call("cuStreamSynchronize", context_.stream);
  }

  std::string compiler() const override { return nvrtc().description(hardware_.capability); }
  std::string compile(const std::string& source) const override {
    return library_of(source) ? source
                              : nvrtc().compile(target_.prelude + source, hardware_.capability);
  }

  std::shared_ptr<const Function> load(const std::string& binary) override {
    const Context::Use use(context_);
    if (const Library* library = library_of(binary)) return library->load(binary);
    void* module = nullptr;
    call("cuModuleLoadData", &module, binary.data());
    auto function = std::make_shared<CudaFunction>();
    function->module = context_.own(module, "cuModuleUnload");
    call("cuModuleGetFunction", &function->entry, module, "snell_kernel");
    call("cuFuncGetAttribute", &function->stack_bytes, driver::local_bytes, function->entry);
    call("cuFuncGetAttribute", &function->declared_bytes, driver::static_shared_bytes,
         function->entry);
    return function;
  }

  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    return std::make_unique<CudaGraph>(context_, std::move(calls), hardware_);
  }

  void issue(std::vector<Call> calls, const Invocation& caller) override {
    const Context::Use use(context_);
    launch_all(calls, hardware_, caller.stream);
  }

  bool finish(void* stream) override {
    const Context::Use use(context_);
    int capturing = 0;
    call("cuStreamIsCapturing", stream, &capturing);
    if (capturing == 0) call("cuStreamSynchronize", stream);
    return capturing == 0;
  }

  void* own_queue() override {
    const Context::Use use(context_);
    return context_.stream;
  }

 private:
  /// Opens NVRTC on first use, so that code that is already compiled runs without it.
  const Nvrtc& nvrtc() const {
    const std::scoped_lock lock(nvrtc_mutex_);
    return nvrtc_ ? *nvrtc_ : nvrtc_.emplace(driver_version() / 1000, hardware_.capability);
  }

  const Library* library_of(const std::string& text) const {
    for (const auto& library : libraries_) {
      if (text.starts_with(library->name())) return library.get();
    }
    return nullptr;
  }

  int ordinal_;
  CudaHardware hardware_;
  Target target_;
  mutable std::mutex nvrtc_mutex_;
  mutable std::optional<Nvrtc> nvrtc_;
  Libraries libraries_;
  Context context_;
};

}  // namespace

std::vector<uint64_t> arguments_of(const Call& launch, bool for_copy_engine) {
  std::vector<uint64_t> words;
  for (const CopyMap& map : launch.grid.maps) {
    const uint64_t address = launch.arguments[map.argument];
    alignas(64) std::array<uint64_t, 16> encoded = {address,
                                                    static_cast<uint64_t>(map.columns),
                                                    static_cast<uint64_t>(map.rows),
                                                    static_cast<uint64_t>(map.stride),
                                                    static_cast<uint64_t>(map.box_rows),
                                                    static_cast<uint64_t>(map.element_bytes),
                                                    static_cast<uint64_t>(map.box_bytes)};
    // The tensor map's third dimension has a stride of 16 bytes, so its coordinate can express the
    // offset from all the other axes of an index.
    const uint64_t sizes[] = {encoded[1], encoded[2], uint64_t{1} << 31};
    const uint64_t strides[] = {encoded[5] * encoded[3], 16};
    const uint32_t box[] = {static_cast<uint32_t>(map.box_bytes / map.element_bytes),
                            static_cast<uint32_t>(map.box_rows), 1};
    const uint32_t steps[] = {1, 1, 1};
    if (for_copy_engine) {
      call("cuTensorMapEncodeTiled", encoded.data(),
           map.element_bytes == 1   ? driver::eight_bits
           : map.element_bytes == 2 ? driver::sixteen_bits
                                    : driver::rounded_to_tf32,
           3U, address, &sizes[0], &strides[0], &box[0], &steps[0], driver::not_interleaved,
           map.box_bytes == Rings::panel_bytes ? driver::swizzle_128 : driver::not_swizzled,
           driver::promote_128, driver::fill_zeros);
    }
    words.insert(words.end(), encoded.begin(), encoded.end());
  }
  words.insert(words.end(), launch.arguments.begin(), launch.arguments.end());
  words.resize(words.size() + 8);  // The kernel's struct is padded to its alignment.
  return words;
}

int count_cuda_devices() {
  if (const int version = driver_version(); version < 12000)
    fail("the NVIDIA driver runs CUDA {}.{}, and Snell needs 12.0 or newer", version / 1000,
         version % 1000 / 10);
  call("cuInit", 0U);
  int count = 0;
  call("cuDeviceGetCount", &count);
  if (count == 0) fail("the NVIDIA driver finds no GPU");
  return count;
}

std::shared_ptr<Backend> open_cuda(int ordinal) {
  if (const int count = count_cuda_devices(); ordinal >= count)
    fail("there is no cuda:{}: this machine has {} GPU(s)", ordinal, count);
  return std::make_shared<Cuda>(ordinal, false);
}

std::shared_ptr<Backend> open_cuda_as_ampere(int ordinal) {
  return std::make_shared<Cuda>(ordinal, true);
}

}  // namespace snell
