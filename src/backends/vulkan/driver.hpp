// The loader, the instance and its physical devices.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "backends/vulkan/vulkan.hpp"

/// SNELL_VK looks a function up in the loader. SNELL_VK_CALL also calls it, and checks its result.
#define SNELL_VK(name) reinterpret_cast<PFN_vk##name>(vulkan::find("vk" #name))
#define SNELL_VK_CALL(name, ...) vulkan::check(SNELL_VK(name)(__VA_ARGS__), "vk" #name)

namespace snell::vulkan {

/// Throws Error if there is no loader, or if it lacks the function.
void* find(const char* name);
/// Throws Error for a failure, or for what the validation layer has reported since the last call.
void check(VkResult result, std::string_view name);

struct Adapter {
  /// Throws Error if there is no such device, or if it lacks what every kernel needs.
  explicit Adapter(int ordinal);
  /// Creates a logical device with exactly the features that `hardware` lists.
  VkDevice open() const;
  /// The first type among `allowed` that has these properties, or -1.
  int memory_type(uint32_t allowed, VkMemoryPropertyFlags wanted) const;
  /// The free bytes in the heap that holds buffers, given that this process has allocated `taken`.
  size_t free_bytes(size_t taken) const;

  VkPhysicalDevice handle;
  VulkanHardware hardware;
  uint32_t queue_family = 0;
  double tick_seconds = 0;  ///< The length of a timestamp's tick; 0 if there are no timestamps.
  uint64_t tick_mask = 0;

 private:
  bool has(std::string_view extension) const;
  void read_limits();
  void choose_queue();

  std::vector<VkExtensionProperties> extensions_;
  VkPhysicalDeviceMemoryProperties memory_{};
};

}  // namespace snell::vulkan
