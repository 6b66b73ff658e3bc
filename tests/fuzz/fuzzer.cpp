// libFuzzer's entry points. The program fuzz_NAME drives the reader NAME, and first writes that
// reader's seeds if it is given --seeds=FOLDER.
#include <cstdint>
#include <filesystem>
#include <fstream>

#include "readers.hpp"

namespace {
const snell::fuzz::Reader* reader = nullptr;
}

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  for (const snell::fuzz::Reader& candidate : snell::fuzz::readers()) {
    if (std::string_view((*arguments)[0]).ends_with(candidate.name)) reader = &candidate;
  }
  constexpr std::string_view option = "--seeds=";
  for (const std::string_view argument : std::span(*arguments, *count)) {
    if (!argument.starts_with(option)) continue;
    const std::filesystem::path folder = argument.substr(option.size());
    int number = 0;
    for (const std::string& seed : reader->seeds()) {
      std::ofstream(folder / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  reader->read({reinterpret_cast<const char*>(data), size});
  return 0;
}
