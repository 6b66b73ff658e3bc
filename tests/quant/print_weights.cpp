// Shows a quantised matrix to the tests in tests/reference: its values go to stdout as raw f32.
//
//   print_weights FILE DEVICE read FORMAT                 the ggml blocks that FILE calls "weight"
//   print_weights FILE DEVICE round FORMAT [ROWS COLUMNS] its floats, with that tile; 0 is all
//   print_weights FILE DEVICE load FORMAT SIZE...         every "N.weight" of that shape, stacked
//
// FILE is safetensors or GGUF, and may have a config.json beside it. With "interpret" for DEVICE,
// only what MatrixMaker needs is compiled.
#include <iostream>

#include "models/matrix_maker.hpp"
#include "snell/gguf.hpp"
#include "snell/ops.hpp"

namespace {

using namespace snell;

Quantization format_named(const std::string& name) {
  for (int code = 0; code <= static_cast<int>(Quantization::INT8); code++) {
    if (name_of(static_cast<Quantization>(code)) == name) return static_cast<Quantization>(code);
  }
  throw Error("there is no format " + name);
}

models::Weight load(const Checkpoint& file, const models::QuantizationConfig& config,
                    Quantization format, const std::vector<int64_t>& shape, const Device& device) {
  std::vector<models::StoredWeight> stacked;
  for (std::string name = "0.weight"; models::contains_weight(file, name); name[0]++) {
    stacked.push_back(models::find_weight(file, name, shape, config));
  }
  if (stacked.empty()) throw Error("there is no 0.weight");
  // Beside halves, a CPU holds whole panels of rows in an order of their own.
  return models::MatrixMaker(DType::BF16, device.is_cpu(), device).load(stacked, format);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::string& path = arguments.at(0);
  const Checkpoint file = path.ends_with(".gguf") ? Gguf(path).tensors() : Checkpoint(path);
  const bool interprets = arguments.at(1) == "interpret";
  const Device device(interprets ? "cpu" : arguments.at(1), 1);
  const std::string& job = arguments.at(2);
  const Quantization format = format_named(arguments.at(3));
  std::vector<int64_t> sizes;
  for (size_t i = 4; i < arguments.size(); i++) sizes.push_back(std::stol(arguments[i]));

  Graph graph;
  Buffers inputs;
  if (job == "load") {
    const auto config = models::read_quantization_config(std::filesystem::path(path).parent_path());
    graph.output("values", load(file, config, format, sizes, device).matrix(graph, DType::F32));
  } else {
    const StoredTensor stored = file.get("weight");
    inputs["weight"] = Buffer::wrap(stored.dtype, stored.shape, stored.bytes.data(), stored.owner);
    const Tensor weight = graph.input("weight", {stored.shape[0], stored.shape[1]}, stored.dtype);
    const auto side = [&](int axis) {
      return sizes[axis] ? std::optional(sizes[axis]) : std::nullopt;
    };
    const auto tile = sizes.empty() ? std::nullopt : std::optional(ScaleTile{side(0), side(1)});
    graph.output("values", dequantize(job == "read" ? from_ggml_blocks(weight, format)
                                                    : quantize(weight, format, tile)));
  }
  const Buffer values =
      (interprets ? interpret(graph, inputs) : compile(graph, {.device = device}).run(inputs))
          .at("values");
  std::cout.write(static_cast<const char*>(values.data()), values.numel() * 4);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
