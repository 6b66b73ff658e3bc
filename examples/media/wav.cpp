// RIFF's chunks, the kinds of sample, and a change of rate.
#include "wav.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <numbers>
#include <snell/error.hpp>
#include <string_view>

namespace {

uint64_t little_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[i]);
  return value;
}

/// The body of the first chunk of that name. A length past the end of the file is what a program
/// leaves that writes to a pipe.
std::string_view find_chunk(std::string_view file, std::string_view name) {
  for (size_t at = 12; at + 8 <= file.size();) {
    const uint64_t length = little_endian(file.substr(at + 4, 4));
    if (file.substr(at, 4) == name) return file.substr(at + 8, length);
    at += 8 + length + length % 2;
  }
  return {};
}

double sample_of(std::string_view bytes, bool is_float) {
  const uint64_t bits = little_endian(bytes);
  if (is_float && bytes.size() == 4) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (is_float) return std::bit_cast<double>(bits);
  if (bytes.size() == 1) return static_cast<double>(bits) / 128 - 1;  // Only these are unsigned.
  return static_cast<double>(static_cast<int64_t>(bits << (64 - 8 * bytes.size()))) / 0x1p63;
}

/// With a windowed sinc that removes what the lower of the two rates cannot hold.
std::vector<float> resample(const std::vector<float>& samples, int64_t from, int64_t to) {
  if (from == to) return samples;
  constexpr int zeros = 32, fineness = 512;
  std::vector<double> filter(zeros * fineness + 2);  // A table, read with interpolation.
  for (int i = 0; i < zeros * fineness; i++) {
    const double x = std::numbers::pi * i / fineness;
    const double blackman = 0.42 + 0.5 * std::cos(x / zeros) + 0.08 * std::cos(2 * x / zeros);
    filter[i] = i == 0 ? 1 : std::sin(x) / x * blackman;
  }
  const double step = static_cast<double>(from) / static_cast<double>(to);
  const double stretch = std::max(step, 1.0);
  std::vector<float> result((std::ssize(samples) * to + from - 1) / from);
  for (size_t at = 0; at < result.size(); at++) {
    const double center = static_cast<double>(at) * step;
    double sum = 0;
    for (int64_t i = std::max<int64_t>(0, std::ceil(center - zeros * stretch));
         i < std::ssize(samples) && i < center + zeros * stretch; i++) {
      const double place = std::abs(i - center) / stretch * fineness;
      const auto below = static_cast<size_t>(place);
      sum += samples[i] * (filter[below] + (filter[below + 1] - filter[below]) * (place - below));
    }
    result[at] = static_cast<float>(sum / stretch);
  }
  return result;
}

}  // namespace

std::vector<float> read_wav(const std::string& path, int64_t rate) {
  const auto refusal = [&](const std::string& cause) { return snell::Error(path + ": " + cause); };
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) throw refusal(error.message());
  if (size > UINT32_MAX) throw refusal("is larger than a WAV file's 4 GiB");
  std::string file(size, 0);
  if (!std::ifstream(path, std::ios::binary).read(file.data(), std::ssize(file)))
    throw refusal("cannot be read");
  if (size < 12 || !file.starts_with("RIFF") || file.substr(8, 4) != "WAVE")
    throw refusal("is not a WAV file");

  const std::string_view format = find_chunk(file, "fmt "), data = find_chunk(file, "data");
  if (format.size() < 16) throw refusal("has no whole 'fmt ' chunk");
  const auto field = [&](size_t at, size_t bytes) {
    return static_cast<int64_t>(little_endian(format.substr(at, bytes)));
  };
  constexpr int integers = 1, floats = 3, extensible = 0xFFFE;
  const int64_t encoding = field(field(0, 2) == extensible && format.size() >= 26 ? 24 : 0, 2);
  const int64_t channels = field(2, 2), own_rate = field(4, 4), bytes = (field(14, 2) + 7) / 8;
  if (!(encoding == integers && bytes >= 1 && bytes <= 4) &&
      !(encoding == floats && (bytes == 4 || bytes == 8))) {
    throw refusal("has encoding " + std::to_string(encoding) + " with " +
                  std::to_string(field(14, 2)) + " bits; save it as PCM or as floats");
  }
  if (own_rate < 4000 || own_rate > 768000)
    throw refusal("has a rate of " + std::to_string(own_rate) + " Hz, outside 4 to 768 kHz");
  if (field(12, 2) != channels * bytes) throw refusal("has frames that do not fit its channels");
  if (channels == 0 || std::ssize(data) < channels * bytes) throw refusal("has no samples");

  std::vector<float> mono(data.size() / (channels * bytes));
  for (int64_t i = 0; i < std::ssize(mono) * channels; i++) {
    const double sample = sample_of(data.substr(i * bytes, bytes), encoding == floats);
    if (!std::isfinite(sample)) throw refusal("has a sample that is not a finite number");
    mono[i / channels] += static_cast<float>(sample / static_cast<double>(channels));
  }
  return resample(mono, own_rate, rate);
}
