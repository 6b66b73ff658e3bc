// Planting a fault in a CPU kernel, on its way through the C++ compiler.
#pragma once

#include <fmt/core.h>

#include "surroundings.hpp"

namespace snell::runtime_support {

/// Stands in for the C++ compiler. The first source that it is given after `arm` goes through the
/// shell command `tamper` as the file "$source".
class TamperingCompiler {
 public:
  TamperingCompiler(const EmptyCache& cache, const std::string& tamper)
      : armed_(cache.folder / "armed"), variable_("SNELL_CXX", cache.script(R"(
for word; do [ "$last" = -xc++ ] && source=$word; last=$word; done
if [ -e "$here/armed" ] && mkdir "$here/fired" 2>/dev/null; then
)" + tamper + R"(
fi
c++ "$@")")) {}

  void arm() const { std::ofstream{armed_}; }

 private:
  std::filesystem::path armed_;
  ScopedVariable variable_;
};

/// A command that gives a kernel with one input another body, which sees x, y and the real
/// `work()`.
inline std::string replace_kernel(const std::string& body) {
  return fmt::format(R"(real=$(sed 's/snell_kernel/real_kernel/' "$source")
{{ printf '%s\n' "$real"; cat; }} > "$source" <<'END'
extern "C" void snell_kernel(const Arguments* given, i64 first, i64 end) {{
  volatile float* y = pointer<f32>(given->at[0]);
  volatile float* x = pointer<f32>(given->at[1]);
  const auto work = [&] {{ real_kernel(given, first, end); }};
  {}
}}
END)",
                     body);
}

}  // namespace snell::runtime_support
