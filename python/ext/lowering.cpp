// What the PyTorch backend needs beyond the public API. Nothing here is checked: PyTorch has
// already proved the sizes, and its tensors vouch for the addresses.
#include "bindings.hpp"
#include "ops/primitives.hpp"

namespace snell::python {
namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

std::vector<void*> pointers(const std::vector<uintptr_t>& addresses) {
  std::vector<void*> result;
  result.reserve(addresses.size());
  for (const uintptr_t address : addresses) result.push_back(pointer(address));
  return result;
}

/// Does nothing and returns false if an input's address is not a multiple of `alignment`.
bool issue(const Program& program, std::vector<int64_t> symbols,
           const std::vector<uintptr_t>& inputs, const std::vector<uintptr_t>& outputs,
           uintptr_t scratch, uintptr_t in_range, uintptr_t stream, uintptr_t alignment) {
  uintptr_t low_bits = 0;
  for (const uintptr_t address : inputs) low_bits |= address;
  if (low_bits % alignment != 0) return false;
  const nb::gil_scoped_release release;
  program.issue({std::move(symbols), pointers(inputs), pointers(outputs), pointer(scratch),
                 pointer(in_range), pointer(stream)});
  return true;
}

}  // namespace

void bind_lowering(nb::module_& module) {
  module.def("_axes", make_axes, "shape"_a, "An index for each axis, to make a view's index from.");
  module.def("_view", ops::view, "x"_a, "shape"_a, "index"_a,
             "result[axes] = x[index], where `index` is made of `_axes(shape)`.");
  module.def(
      "_evaluate",
      [](const Shape& sizes, const std::vector<int64_t>& symbols) {
        return evaluate(sizes, symbols);
      },
      "sizes"_a, "symbols"_a);
  module.def(
      "_wrap",
      [](DType type, std::vector<int64_t> shape, uintptr_t address, const Device& device) {
        return Buffer::wrap(type, std::move(shape), pointer(address), device);
      },
      "dtype"_a, "shape"_a, "address"_a, "device"_a);
  module.def("_issue", issue);
  module.def("_scratch_bytes", [](const Program& program, const std::vector<int64_t>& symbols) {
    return program.scratch_bytes(symbols);
  });
  module.def("_checks_indices", [](const Program& program) { return program.checks_indices(); });
}

}  // namespace snell::python
