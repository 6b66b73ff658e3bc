// Opening a device for code that has been compiled already.
#pragma once

#include "snell/device.hpp"

namespace snell {

/// As `Device(name, threads)`, but a GPU needs no NVRTC, and "auto" prefers the kind of device that
/// has this instruction set.
Device open_for_code(std::string_view name, int threads, std::string_view instruction_set);

}  // namespace snell
