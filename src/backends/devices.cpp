// From a device's name to its backend.
#include "backends/devices.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <functional>
#include <map>
#include <mutex>

#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda.hpp"
#include "backends/vulkan/vulkan.hpp"
#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell {
namespace {

constexpr int max_threads = 4096;

/// Backends are never closed: buffers and programs may outlive any other owner.
std::shared_ptr<Backend> open_once(std::string_view name, int number,
                                   const std::function<std::shared_ptr<Backend>()>& open) {
  static std::mutex mutex;
  static auto& opened = *new std::map<std::pair<std::string, int>, std::shared_ptr<Backend>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Backend>& backend = opened[{std::string(name), number}];
  if (!backend) backend = open();
  return backend;
}

/// The bandwidth that NVIDIA's driver rates a card of this name at, or 0.
double rating_from_cuda(const std::string& card) {
  try {
    for (int ordinal = 0; ordinal < count_cuda_devices(); ordinal++) {
      if (const auto twin = open_cuda(ordinal); twin->description() == card)
        return twin->bandwidth();
    }
  } catch (const Error&) {
    return 0;
  }
  return 0;
}

/// Devices that are called NAME or NAME:N.
struct Family {
  std::string_view name;
  int (*count)();
  std::shared_ptr<Backend> (*open)(int ordinal);
};
constexpr Family families[] = {{"cuda", count_cuda_devices, open_cuda},
                               {"vulkan", count_vulkan_devices, [](int ordinal) {
                                  return open_vulkan(ordinal, {.rating = rating_from_cuda});
                                }}};

std::shared_ptr<Backend> open_gpu(const Family& family, int ordinal, bool to_compile) {
  auto backend = open_once(family.name, ordinal, [&] { return family.open(ordinal); });
  if (to_compile) backend->compiler();  // Throws if there is none.
  return backend;
}

std::shared_ptr<Backend> open_named(std::string_view name, int threads, bool to_compile) {
  if (threads < 0 || threads > max_threads)
    fail("the number of threads must be from 0 to {}, not {}", max_threads, threads);
  if (threads == 0) threads = host_cores();
  if (name == "auto") {
    try {
      return open_gpu(families[0], 0, to_compile);
    } catch (const Error& error) {
      // Warn only if there is an NVIDIA driver: without one, the user does not expect a GPU.
      static std::atomic_flag warned;
      if (open_library("libcuda.so.1") && !warned.test_and_set())
        warn(fmt::format("using the CPU, since {}", error.what()));
      name = "cpu";
    }
  }
  if (name == "cpu") return open_once(name, threads, [&] { return open_cpu(threads); });
  if (name.starts_with("cpu:"))
    return open_once(name, threads, [&] { return open_cpu(threads, name.substr(4)); });
  if (name.starts_with("cuda:sm_"))
    return open_once(name, 0, [&] { return open_absent_gpu(name.substr(5)); });
  const size_t colon = name.find(':');
  const std::string_view number = colon == std::string_view::npos ? "0" : name.substr(colon + 1);
  const Family* family = std::ranges::find(families, name.substr(0, colon), &Family::name);
  int ordinal = -1;
  if (std::from_chars(number.begin(), number.end(), ordinal).ptr != number.end() || ordinal < 0 ||
      family == std::end(families))
    fail("'{}' is not a device: use auto, cpu, cuda[:N] or vulkan[:N]", name);
  return open_gpu(*family, ordinal, to_compile);
}

}  // namespace

Device open_for_code(std::string_view name, int threads, std::string_view instruction_set) {
  if (name == "auto" && instruction_set.starts_with("spirv")) name = "vulkan";
  if (name == "auto" && !instruction_set.starts_with("sm_")) name = "cpu";
  return Device(open_named(name, threads, /*to_compile=*/false));
}

Device::Device(std::string_view name, int threads)
    : backend_(open_named(name, threads, /*to_compile=*/true)) {}
std::string Device::name() const { return backend_->name(); }
std::string Device::description() const { return backend_->description(); }
bool Device::is_cpu() const { return !backend_->target().lanes_are_threads; }
size_t Device::free_bytes() const { return backend_->free_bytes(); }
double Device::bandwidth() const { return backend_->bandwidth(); }

std::vector<DeviceStatus> list_devices() {
  std::vector<DeviceStatus> devices;
  const auto add = [&](const std::string& name) {
    try {
      if (name == "cpu") find_host_compiler();
      devices.push_back({name, true, Device(name).description()});
    } catch (const Error& error) {
      devices.push_back({name, false, error.what()});
    }
  };
  add("cpu");
  for (const Family& family : families) {
    try {
      for (int ordinal = 0; ordinal < family.count(); ordinal++)
        add(fmt::format("{}:{}", family.name, ordinal));
    } catch (const Error& error) {
      devices.push_back({std::string(family.name), false, error.what()});
    }
  }
  return devices;
}

}  // namespace snell
