// run_on_host_cuda FOLDER runs the file FOLDER/graph on the host model of CUDA, for the Python
// tests. Its sizes are fixed. Input i is read from FOLDER/input-i, and the output that is i-th by
// name is written to FOLDER/output-i, as plain elements.
#include <fstream>
#include <iostream>

#include "graph/expr.hpp"
#include "host_cuda.hpp"
#include "runtime/system.hpp"
#include "snell/program.hpp"

int main(int count, char** arguments) try {
  if (count != 2) snell::fail("usage: run_on_host_cuda FOLDER");
  const std::filesystem::path folder = arguments[1];
  const snell::Device device = host_cuda();
  const auto program = compile(snell::Graph::load(folder / "graph", device), {.device = device});
  snell::Buffers inputs;
  for (const snell::Port& port : program.ports().inputs) {
    const std::string bytes =
        snell::read_file(folder / fmt::format("input-{}", inputs.size())).value_or("");
    inputs[port.name] = snell::Buffer(port.type, snell::evaluate(port.shape, {}), device);
    inputs[port.name].write(bytes.data(), bytes.size());
  }
  int number = 0;
  for (const auto& [name, result] : program.run(inputs)) {
    std::ofstream(folder / fmt::format("output-{}", number++), std::ios::binary)
        .write(static_cast<const char*>(result.data()),
               static_cast<std::streamsize>(result.bytes()));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
