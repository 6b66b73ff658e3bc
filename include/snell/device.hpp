// A device is where programs run and buffers live.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

// The installed CMake package defines this, to tell the library where its snell-worker is.
#ifdef SNELL_INSTALLED_WORKER
extern "C" [[gnu::weak]] const char snell_installed_worker[] = SNELL_INSTALLED_WORKER;
#endif

namespace snell {

class Backend;

/// A shared handle. Opening a GPU twice gives the same device.
class Device {
 public:
  /// `name` is "auto" (CUDA, or else the CPU), "cpu", "cuda[:N]" or "vulkan[:N]". `threads`
  /// is the size of the CPU's pool; 0 takes one for each core that the process may use.
  /// "cpu:SET" and "cuda:SET", such as "cpu:avx2" and "cuda:sm_90", compile for another machine's
  /// instruction set. Their programs can be saved, and run only if this CPU has that set.
  Device(std::string_view name = "auto", int threads = 0);
  Device(const char* name) : Device(std::string_view(name)) {}
  /// For backends and their tests; not a stable interface.
  explicit Device(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}
  const std::shared_ptr<Backend>& backend() const { return backend_; }

  /// "cpu", "cuda:N" or "vulkan:N".
  std::string name() const;
  /// The hardware, such as "NVIDIA H200".
  std::string description() const;
  /// Also true of another machine's CPU, and false of another machine's GPU.
  bool is_cpu() const;
  size_t free_bytes() const;
  /// Bytes per second: a GPU's rating, or a CPU's read speed, measured now on its threads.
  double bandwidth() const;

 private:
  std::shared_ptr<Backend> backend_;
};

struct DeviceStatus {
  std::string name;
  bool usable = false;
  std::string description;  ///< The hardware if it is usable, else what is missing.
};

/// Every device of this machine, and every kind of device that is missing, with the reason.
std::vector<DeviceStatus> list_devices();

}  // namespace snell
