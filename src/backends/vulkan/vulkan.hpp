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
  int pushed_bytes = 0;   ///< The size of the push constants.
  uint32_t max_jobs = 0;  ///< The most workgroups in one dispatch.
  uint64_t max_buffer_bytes = 0;
  bool has_8_bits = false, has_16_bits = false, has_f64 = false;
  bool has_dots = false;  ///< Whether dot products of bytes are accelerated.
  /// Whether it has NVIDIA's cooperative matrices of 16 × 8 sums in f32, 16 halves deep.
  bool has_matrices = false;
  /// Whether a kernel can require that NaNs, infinities and signed zeros are preserved.
  bool keeps_nans = false;

  /// How many arguments fit in push constants. The backend uses two words itself: the first job's
  /// number, and the address of the arguments in memory.
  int pushed_arguments() const { return pushed_bytes / 8 - 2; }
};
Target describe_vulkan(const VulkanHardware& hardware);
/// A kernel for one subgroup. It sets the u32 at its argument unless each lane holds those elements
/// of a cooperative matrix that the target's row says it does.
std::string matrix_layout_check();

struct VulkanOptions {
  /// Gives the rated bandwidth of a device by name, which Vulkan does not report. If it gives none,
  /// the bandwidth is measured.
  std::function<double(const std::string& name)> rating;
  /// For tests: edits the description of the hardware.
  std::function<void(VulkanHardware&)> alter;
};

/// Discrete GPUs come first. Throws Error, saying what is missing, if there is no device.
int count_vulkan_devices();
/// Makes no logical device until memory or a kernel needs one.
std::shared_ptr<Backend> open_vulkan(int ordinal, VulkanOptions options = {});

/// These run glslc or spirv-cross. They throw Error if the program is not installed, or if it
/// fails.
std::string glsl_compiler();
std::string compile_glsl(const std::string& source);
std::string translate_to_metal(const std::string& spirv);

inline constexpr std::string_view khr_matrices = "SPV_KHR_cooperative_matrix";
/// The same module, with that extension in place of SPV_NV_cooperative_matrix.
std::string with_khr_matrices(const std::string& spirv);

}  // namespace snell
