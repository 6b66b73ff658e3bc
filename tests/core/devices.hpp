// The devices that tests run compiled programs on.
#pragma once

#include <vector>

#include "snell/device.hpp"

std::vector<snell::Device> test_devices();
