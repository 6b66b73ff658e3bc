// NVIDIA GPUs. The driver and NVRTC are opened at run time, so one binary runs with or without
// them.
#pragma once

#include "runtime/backend.hpp"

namespace snell {

/// Throws Error, saying what is missing, if there is no driver or no GPU.
int count_cuda_devices();
/// Makes no context until memory or a kernel needs one.
std::shared_ptr<Backend> open_cuda(int ordinal);
/// The same GPU with the prelude for GPUs other than Hopper, so that one machine can test both
/// preludes.
std::shared_ptr<Backend> open_cuda_as_ampere(int ordinal);
/// For compiling only. `instruction_set` is such as "sm_90".
std::shared_ptr<Backend> open_absent_gpu(std::string_view instruction_set);
/// A kernel's argument words: its tensor maps, and then the call's own arguments.
std::vector<uint64_t> arguments_of(const Call& launch, bool for_copy_engine);

struct CudaHardware {
  std::string name;
  int capability = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  int resident_threads = 0;  ///< On one SM.
  double clock_hertz = 0;
  double cache_bytes = 0;
  double bandwidth = 0;
  int shared_bytes = 0;  ///< The most shared memory that a thread block can have.
  bool as_ampere = false;

  std::string instruction_set() const { return "sm_" + std::to_string(capability); }
  /// Whether it has Hopper's TMA, and with it `wgmma`, which no other generation has.
  bool has_copy_engine() const { return capability == 90 && !as_ampere; }
};
Target describe_cuda(const CudaHardware& hardware);

/// Where the toolkit, conda and pip have put a library, the newest first.
std::vector<std::string> find_cuda_files(std::string_view name, int newest_major);
/// Null if it is not installed. It is opened only when one of its kernels is loaded.
std::shared_ptr<const Library> find_cublas(int newest_major);

class Nvrtc {
 public:
  /// The newest NVRTC that has at most this major version, and builds for a GPU of this capability.
  /// Throws Error if there is none.
  explicit Nvrtc(int newest_major, int capability = 80);
  /// Its version and options.
  std::string description(int capability) const;
  /// Returns a cubin. Throws Error with the compiler's message.
  std::string compile(const std::string& source, int capability) const;

 private:
  void* library_ = nullptr;
  int major_ = 0, minor_ = 0;
};

}  // namespace snell
