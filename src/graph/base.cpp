#include "graph/base.hpp"

#include <xxhash.h>

#include <cstdio>
#include <cstdlib>

namespace snell {

Hash hash_text(std::string_view text) { return XXH3_64bits(text.data(), text.size()); }

std::string hex(Hash hash) { return fmt::format("{:016x}", hash); }

int debug_level() {
  const char* level = std::getenv("SNELL_DEBUG");
  return level ? static_cast<int>(std::strtol(level, nullptr, 10)) : 0;
}

void warn(const std::string& message) {
  std::fprintf(stderr, "snell: warning: %s\n", message.c_str());
}

}  // namespace snell
