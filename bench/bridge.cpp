// What kernels.py calls, through ctypes. Each function returns an error's message, or null.
#include <map>

#include "workloads.hpp"

namespace {

using namespace snell;

/// The one workload that is being measured.
struct Current {
  std::vector<Buffers> sets;
  Graph graph;
  Program program;
  std::string text;
} current;

const char* guarded(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    current.text = error.what();
    return current.text.c_str();
  }
}

}  // namespace

extern "C" {

const char* reset() {
  return guarded([] { current = {}; });
}

/// Appends a bf16 input on the host to a set of inputs.
const char* add_input(int set, const void* data, const int64_t* shape, int rank) {
  return guarded([&] {
    current.sets.resize(std::max<size_t>(current.sets.size(), set + 1));
    const Buffer buffer = Buffer::wrap(DType::BF16, {shape, shape + rank}, data).to(Device("cuda"));
    current.sets[set].emplace(std::to_string(current.sets[set].size()), buffer);
  });
}

const char* build(const char* name, double search_seconds) {
  return guarded([&] {
    current.graph = Graph();
    std::vector<Tensor> inputs;
    for (const auto& [input, buffer] : current.sets.at(0))
      inputs.push_back(current.graph.input(input, {buffer.shape().begin(), buffer.shape().end()},
                                           buffer.dtype()));
    current.graph.output("result", workload(name, inputs));
    current.program =
        compile(current.graph, {.search = std::chrono::duration<double>(search_seconds),
                                .device = Device("cuda"),
                                .examples = current.sets[0]});
  });
}

/// The result for the first set.
const char* run(void* result, size_t bytes) {
  return guarded([&] {
    const Buffer buffer = current.program.run(current.sets.at(0)).at("result");
    if (buffer.bytes() != bytes) throw Error("the result has another size");
    Buffer::wrap(buffer.dtype(), buffer.shape(), result).write(buffer.data(), bytes);
  });
}

const char* seconds_per_run(int rounds, double* seconds) {
  return guarded([&] {
    std::vector<Buffers> runs;
    for (int round = 0; round < rounds; round++)
      runs.insert(runs.end(), current.sets.begin(), current.sets.end());
    *seconds = current.program.time(runs) / static_cast<double>(runs.size());
  });
}

const char* describe(const char** text, size_t* scratch_bytes) {
  return guarded([&] {
    current.text = current.program.report().str();
    *text = current.text.c_str();
    *scratch_bytes = current.program.report().scratch_bytes;
  });
}
}
