// The devices that tests run compiled programs on.
#pragma once

#include <vector>

#include "snell/device.hpp"

/// The CPU, every GPU, and last `host_cuda()`.
std::vector<snell::Device> test_devices();
