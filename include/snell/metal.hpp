// Apple's GPUs are reached through MoltenVK, which translates kernels with SPIRV-Cross.
#pragma once

#include <string>

#include "snell/device.hpp"

namespace snell {

/// The `source` of a kernel's report from a Vulkan device, in the Metal Shading Language. Throws
/// Error for another device, or if SPIRV-Cross is not installed.
std::string metal_source(const Device& device, const std::string& source);

}  // namespace snell
