// Debian 12's glslc knows only NVIDIA's older extension for cooperative matrices, whose types do
// not say which operand they are for. The driver then transposes the right operand at every
// product, which halves its speed. So the compiler's output is rewritten for
// SPV_KHR_cooperative_matrix.
#include <cstring>
#include <map>

#include "backends/vulkan/vulkan.hpp"

namespace snell {
namespace {

using Words = std::vector<uint32_t>;

// From the SPIR-V specification.
constexpr size_t header_words = 5, bound_word = 3;
constexpr uint32_t op_extension = 10, op_capability = 17, op_float_type = 22;
constexpr uint32_t op_true = 41, op_false = 42, op_constant = 43;
constexpr uint32_t old_capability = 5357, old_type = 5358, old_load = 5359, old_multiply = 5361;
constexpr uint32_t new_capability = 6022, new_type = 4456, new_load = 4457, new_multiply = 4459;
constexpr std::string_view old_extension = "SPV_NV_cooperative_matrix";

Words words_of(std::string_view bytes, size_t count) {
  Words words(count);
  std::memcpy(words.data(), bytes.data(), bytes.size());
  return words;
}

Words literal_of(std::string_view text) { return words_of(text, text.size() / 4 + 1); }

}  // namespace

std::string with_khr_matrices(const std::string& spirv) {
  if (spirv.find(old_extension) == spirv.npos) return spirv;
  const Words in = words_of(spirv, spirv.size() / 4);
  Words out(in.begin(), in.begin() + header_words);
  const auto add = [&](uint32_t op, const Words& operands) {
    out.push_back(static_cast<uint32_t>(operands.size() + 1) << 16 | op);
    out.insert(out.end(), operands.begin(), operands.end());
  };
  // By id: a constant's value and its type, or a float type's width.
  std::map<uint32_t, uint32_t> values, types;
  uint32_t zero = 0;  // The id of a new constant. 1 and 2 follow it.
  for (size_t at = header_words; at < in.size(); at += in[at] >> 16) {
    uint32_t op = in[at] & 0xffff;
    Words x(&in[at] + 1, &in[at] + (in[at] >> 16));
    if (op == op_float_type) values[x[0]] = x[1];
    if (op == op_true || op == op_false) values[x[1]] = op == op_true;
    if (op == op_constant) std::tie(values[x[1]], types[x[1]]) = std::pair(x[2], x[0]);
    if (op == op_capability && x[0] == old_capability) x[0] = new_capability;
    if (op == op_extension && x == literal_of(old_extension)) x = literal_of(khr_matrices);
    if (op == old_multiply) op = new_multiply;
    if (op == old_type) {
      if (zero == 0) {
        zero = out[bound_word];
        for (uint32_t value = 0; value < 3; value++)
          add(op_constant, {types[x[2]], out[bound_word]++, value});
      }
      // The use is 0 for the left operand, which is square, 1 for the right one, and 2 for sums.
      op = new_type;
      x.push_back(zero + (values[x[1]] == 32 ? 2 : values[x[3]] != values[x[4]]));
    }
    if (op == old_load) {
      // A stride and whether it goes by columns become a layout and a stride.
      op = new_load;
      std::tie(x[3], x[4]) = std::pair<uint32_t, uint32_t>(zero + values[x[4]], x[3]);
    }
    add(op, x);
  }
  return {reinterpret_cast<const char*>(out.data()), 4 * out.size()};
}

}  // namespace snell
