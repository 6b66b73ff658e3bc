// Any GPU with Vulkan 1.3. The loader is opened at run time, so one binary runs with or without it.
#pragma once

#include <functional>

#include "runtime/backend.hpp"

namespace snell {

struct VulkanHardware {
  std::string name;
  uint32_t vendor = 0, model = 0;
  bool is_discrete = false;
  int units = 0, resident_threads = 0;  ///< 0 if the driver does not say.
  int lanes = 0, max_threads = 0, shared_bytes = 0;
  int pushed_bytes = 0;   ///< Of arguments.
  uint32_t max_jobs = 0;  ///< In one dispatch.
  uint64_t max_buffer_bytes = 0;
  bool has_8_bits = false, has_16_bits = false, has_f64 = false;
  bool has_dots = false;    ///< As instructions.
  bool keeps_nans = false;  ///< Whether a kernel can insist on NaNs, infinities and signed zeros.

  /// Two words of the pushed ones are the backend's own.
  int pushed_arguments() const { return pushed_bytes / 8 - 2; }
};
Target describe_vulkan(const VulkanHardware& hardware);

struct VulkanOptions {
  /// Vulkan has no rating of a device's bandwidth. If this gives none for the name, it is measured.
  std::function<double(const std::string& name)> rating;
  /// For tests: changes what the device is taken to be.
  std::function<void(VulkanHardware&)> alter;
};

/// Discrete GPUs come first. Throws Error, saying what is missing, if there is no device.
int count_vulkan_devices();
/// Makes no logical device until memory or a kernel needs one.
std::shared_ptr<Backend> open_vulkan(int ordinal, VulkanOptions options = {});

/// These throw Error if their program is not installed, or with its message.
std::string glsl_compiler();
std::string compile_glsl(const std::string& source);
std::string translate_to_metal(const std::string& spirv);

}  // namespace snell
