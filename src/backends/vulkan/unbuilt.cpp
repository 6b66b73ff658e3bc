// Takes the place of this folder's other sources where Vulkan's headers are not installed.
#include "backends/vulkan/vulkan.hpp"
#include "graph/base.hpp"
#include "snell/metal.hpp"

namespace snell {

[[noreturn]] static void refuse() {
  fail("this Snell was built without Vulkan's headers (libvulkan-dev)");
}

int count_vulkan_devices() { refuse(); }
std::shared_ptr<Backend> open_vulkan(int, VulkanOptions) { refuse(); }
std::string metal_source(const Device&, const std::string&) { refuse(); }

}  // namespace snell
