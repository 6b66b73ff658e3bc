// The devices that tests run compiled programs on.
#pragma once

#include <vector>

#include "backends/vulkan/vulkan.hpp"
#include "snell/device.hpp"

/// One device or none, under the validation layer if that is installed.
std::vector<snell::Device> vulkan_devices(std::string* why_none = nullptr);
bool has_validation_layer();
/// The same device, described otherwise.
snell::Device altered_vulkan(const snell::Device& device,
                             const std::function<void(snell::VulkanHardware&)>& alter);

/// Those of CUDA, or Vulkan's if $SNELL_TEST_DEVICE names it.
std::vector<snell::Device> test_gpus(std::string* why_none = nullptr);

/// The CPU, the GPUs, and last `host_cuda()`; or Vulkan's alone, if $SNELL_TEST_DEVICE names it.
std::vector<snell::Device> test_devices();
