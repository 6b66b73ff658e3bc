// Sound from a WAV file.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

/// The mean of the channels, at `rate` samples a second, with full scale at ±1. Takes integers of 8
/// to 32 bits and floats of 32 or 64, at 4 to 768 kHz.
std::vector<float> read_wav(const std::string& path, int64_t rate);
