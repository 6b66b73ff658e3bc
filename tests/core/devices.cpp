#include "devices.hpp"

#include <cstdlib>
#include <iostream>

#include "host_cuda.hpp"
#include "runtime/system.hpp"
#include "snell/error.hpp"

using namespace snell;

bool has_validation_layer() {
  return !find_files("/usr/share/vulkan/explicit_layer.d/*khronos_validation*").empty();
}

static bool tests_vulkan() { return environment("SNELL_TEST_DEVICE").starts_with("vulkan"); }

std::vector<Device> vulkan_devices(std::string* why_none) {
  if (has_validation_layer()) setenv("SNELL_VULKAN_VALIDATE", "1", /*replace=*/0);
  setenv("SNELL_TEST_LAVAPIPE", "1", /*replace=*/0);
  try {
    return {Device(tests_vulkan() ? environment("SNELL_TEST_DEVICE") : "vulkan")};
  } catch (const Error& error) {
    if (why_none) *why_none = error.what();
    return {};
  }
}

Device altered_vulkan(const Device& device, const std::function<void(VulkanHardware&)>& alter) {
  static auto& kept = *new std::vector<Device>;
  const int ordinal = std::stoi(device.name().substr(sizeof("vulkan")));
  return kept.emplace_back(open_vulkan(ordinal, {.alter = alter}));
}

std::vector<Device> test_gpus(std::string* why_none) {
  std::string reason;
  std::vector<Device> devices = tests_vulkan() ? vulkan_devices(&reason) : std::vector<Device>();
  if (!reason.empty()) {
    constexpr int skipped = 77;
    std::cerr << "no test is run, since " << reason << "\n";
    std::_Exit(skipped);
  }
  if (tests_vulkan()) return devices;
  try {
    for (int ordinal = 0; ordinal < count_cuda_devices(); ordinal++)
      devices.emplace_back("cuda:" + std::to_string(ordinal));
  } catch (const Error& error) {
    if (why_none) *why_none = error.what();
  }
  return devices;
}

std::vector<Device> test_devices() {
  std::vector<Device> devices = test_gpus();
  if (tests_vulkan()) return devices;
  devices.emplace(devices.begin(), "cpu");
  devices.push_back(host_cuda());
  return devices;
}
