// From a device's name to its backend.
#include <atomic>
#include <charconv>
#include <map>
#include <mutex>

#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda.hpp"
#include "graph/base.hpp"
#include "runtime/system.hpp"
#include "snell/device.hpp"

namespace snell {
namespace {

constexpr int max_threads = 4096;

/// Backends are never closed: buffers and programs may outlive any other owner.
std::shared_ptr<Backend> open_once(std::shared_ptr<Backend> (*open)(int), int number) {
  static std::mutex mutex;
  static auto& opened = *new std::map<std::pair<decltype(open), int>, std::shared_ptr<Backend>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Backend>& backend = opened[{open, number}];
  if (!backend) backend = open(number);
  return backend;
}

std::shared_ptr<Backend> open_best(int threads) {
  try {
    return open_once(open_cuda, 0);
  } catch (const Error& error) {
    // With no driver at all, nobody expects a GPU.
    static std::atomic_flag warned;
    if (open_library("libcuda.so.1") && !warned.test_and_set())
      warn(fmt::format("using the CPU, since {}", error.what()));
    return open_once(open_cpu, threads);
  }
}

std::shared_ptr<Backend> open_named(std::string_view name, int threads) {
  if (threads < 0 || threads > max_threads)
    fail("the number of threads must be from 0 to {}, not {}", max_threads, threads);
  if (threads == 0) threads = host_cores();
  if (name == "auto") return open_best(threads);
  if (name == "cpu") return open_once(open_cpu, threads);
  if (name == "cuda") return open_once(open_cuda, 0);
  int ordinal = -1;
  const bool numbered = name.starts_with("cuda:") &&
                        std::from_chars(name.begin() + 5, name.end(), ordinal).ptr == name.end();
  if (!numbered || ordinal < 0) fail("'{}' is not a device: use auto, cpu, cuda or cuda:N", name);
  return open_once(open_cuda, ordinal);
}

}  // namespace

Device::Device(std::string_view name, int threads) : backend_(open_named(name, threads)) {}
std::string Device::name() const { return backend_->name(); }
std::string Device::description() const { return backend_->description(); }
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
  try {
    for (int ordinal = 0; ordinal < count_cuda_devices(); ordinal++)
      add(fmt::format("cuda:{}", ordinal));
  } catch (const Error& error) {
    devices.push_back({"cuda", false, error.what()});
  }
  return devices;
}

}  // namespace snell
