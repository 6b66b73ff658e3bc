// Writing a graph by hand whose data are drawn like a random graph's.
#pragma once

#include "random_graph.hpp"

namespace snell {

class GraphBuilder {
 public:
  explicit GraphBuilder(const Device& device) : device_(device) {}

  Dim symbol(int64_t most, int64_t least = 1) {
    result.symbol_ranges.emplace_back(least, most);
    return result.graph.symbol(next_name(), least, most, most);
  }
  Tensor input(const Shape& shape, DType type = DType::F32) { return input({any, type, shape}); }
  Tensor indices(const Shape& shape, const Dim& limit) {
    return input({RandomData::Kind::Index, DType::I32, shape, limit});
  }
  Tensor constant(const Shape& shape, DType type) {
    return result.graph.constant(RandomData{any, type, shape}.draw(names_++, {}));
  }
  Tensor state(const std::vector<int64_t>& shape, DType type) {
    const std::string name = next_name();
    result.state_data[name] = {any, type, Shape(shape.begin(), shape.end())};
    return result.graph.state(name, result.state[name] = Buffer(type, shape, device_));
  }
  void output(const Tensor& value) { result.graph.output(next_name(), value); }

  RandomGraph result;

 private:
  static constexpr auto any = RandomData::Kind::Any;

  std::string next_name() { return "t" + std::to_string(names_++); }
  Tensor input(const RandomData& data) {
    const std::string name = next_name();
    result.input_data[name] = data;
    return result.graph.input(name, data.shape, data.type);
  }

  Device device_;
  int names_ = 0;
};

}  // namespace snell
