// GLSL to SPIR-V by shaderc, and on to Metal by SPIRV-Cross. Both are run as programs: Debian 12's
// shared shaderc cannot be opened by any program but its own.
#include "backends/vulkan/vulkan.hpp"
#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell {
namespace {

using Command = std::vector<std::string>;

/// Targets Vulkan 1.2, because from SPIR-V 1.6 on a kernel's subgroups may be of any size.
/// Optimising is left to the driver.
Command glslc() {
  if (find_program("glslc").empty())
    fail("there is no glslc on PATH: install Debian's glslc or conda's shaderc");
  return {"glslc", "--target-env=vulkan1.2", "-fshader-stage=compute"};
}

std::string filter(Command command, const char* output_option, const std::string& content) {
  const MemoryFile input(content);
  const MemoryFile output;
  command.insert(command.end(), {input.path(), output_option, output.path()});
  std::string message;
  const int status = Process(command, Process::Role::Tool).finish(message);
  std::string result = read_file(output.path()).value_or("");
  if (status != 0 || result.empty())
    fail("{} could not build a kernel:\n{}", command[0], message.substr(0, 4000));
  return result;
}

}  // namespace

std::string glsl_compiler() { return join(glslc(), " "); }

std::string compile_glsl(const std::string& source) {
  return with_khr_matrices(filter(glslc(), "-o", source));
}

std::string translate_to_metal(const std::string& spirv) {
  if (find_program("spirv-cross").empty())
    fail("there is no spirv-cross on PATH: install the package of that name");
  return filter({"spirv-cross", "--msl", "--msl-version", "30000"}, "--output", spirv);
}

}  // namespace snell
