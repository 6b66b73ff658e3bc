// A device with any instruction set. Each launch is a program of its own that shares the device's
// memory, and that runs under qemu-user if this machine cannot run it.
#pragma once

#include <optional>
#include <string_view>

#include "snell/device.hpp"

/// Nothing if the cross compiler or the emulator is not installed, or it cannot be emulated.
std::optional<snell::Device> emulated_cpu(std::string_view instruction_set);
