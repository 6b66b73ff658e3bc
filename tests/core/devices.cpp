#include "devices.hpp"

#include "host_cuda.hpp"

std::vector<snell::Device> test_devices() {
  std::vector<snell::Device> devices;
  for (const snell::DeviceStatus& status : snell::list_devices()) {
    if (status.usable) devices.emplace_back(status.name);
  }
  devices.push_back(host_cuda());
  return devices;
}
