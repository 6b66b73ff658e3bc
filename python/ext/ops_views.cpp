// Views and indexing.
#include "ops.hpp"
#include "ops/primitives.hpp"

namespace snell::python {
namespace {

using Subscripts = const std::vector<std::optional<Tensor>>&;

std::vector<Tensor> all_given(Subscripts indices) {
  std::vector<Tensor> tensors;
  for (Maybe index : indices) tensors.push_back(given(index));
  return tensors;
}

Tensor pad_in_mode(const Tensor& x, const std::vector<Dim>& widths, std::string_view mode,
                   const TensorLike& value) {
  if (mode == "constant") return pad(x, widths, value);
  if (mode == "reflect") return pad(x, widths, PadMode::Reflect);
  if (mode == "replicate") return pad(x, widths, PadMode::Replicate);
  if (mode == "circular") return pad(x, widths, PadMode::Circular);
  fail("pad: the mode is \"constant\", \"reflect\", \"replicate\" or \"circular\", not \"{}\"",
       mode);
}

}  // namespace

void bind_views(nb::module_& m) {
  m.def("reshape", reshape, "x"_a, "shape"_a);
  m.def("flatten", nb::overload_cast<const Tensor&, int, int>(flatten), "x"_a, "first_axis"_a = 0,
        "last_axis"_a = -1);
  m.def("unflatten", nb::overload_cast<const Tensor&, int, const Shape&>(unflatten), "x"_a,
        "axis"_a, "sizes"_a);
  m.def("permute", permute, "x"_a, "axes"_a);
  m.def("transpose", transpose, "x"_a, "axis0"_a, "axis1"_a);
  m.def("unsqueeze", unsqueeze, "x"_a, "axis"_a);
  m.def("squeeze", squeeze, "x"_a, "axes"_a = nb::tuple());
  m.def("expand", expand, "x"_a, "shape"_a);
  m.def("narrow", narrow, "x"_a, "axis"_a, "start"_a, "length"_a);
  m.def("slice", slice, "x"_a, "axis"_a, "start"_a = nb::none(), "end"_a = nb::none(),
        "step"_a = 1);
  m.def("select", select, "x"_a, "axis"_a, "index"_a);
  m.def("flip", flip, "x"_a, "axes"_a);
  m.def("unfold", unfold, "x"_a, "axis"_a, "size"_a, "step"_a);
  m.def("repeat_interleave", repeat_interleave, "x"_a, "repeats"_a, "axis"_a);
  m.def("movedim", movedim, "x"_a, "source"_a, "destination"_a);
  m.def("roll", roll, "x"_a, "shift"_a, "axis"_a);
  m.def("diagonal", diagonal, "x"_a, "offset"_a = 0, "axis0"_a = 0, "axis1"_a = 1);
  m.def("diag_embed", diag_embed, "x"_a, "offset"_a = 0);
  m.def("as_strided", as_strided, "x"_a, "shape"_a, "strides"_a, "offset"_a = 0);
  m.def("tile", tile, "x"_a, "counts"_a);
  m.def("pad", pad_in_mode, "x"_a, "widths"_a, "mode"_a = "constant", "value"_a = 0);
  m.def("split", split, "x"_a, "size"_a, "axis"_a = 0);
  m.def("chunk", chunk, "x"_a, "chunks"_a, "axis"_a = 0);
  m.def("unbind", unbind, "x"_a, "axis"_a = 0);
  m.def("slice_scatter", slice_scatter, "x"_a, "source"_a, "axis"_a, "start"_a = nb::none(),
        "end"_a = nb::none(), "step"_a = 1);
  m.def("cat", cat, "tensors"_a, "axis"_a = 0);
  m.def("stack", stack, "tensors"_a, "axis"_a = 0);
  m.def("split_with_sizes", split_with_sizes, "x"_a, "sizes"_a, "axis"_a = 0);
  m.def(
      "_guarded_view",
      [](const Tensor& x, const Shape& shape, const Shape& index, const Shape& guards) {
        return ops::guarded_view(x, shape, index, {}, guards);
      },
      "x"_a, "shape"_a, "index"_a, "guards"_a,
      "As `_view`, but 0 outside `x` and where a guard is negative.");
  m.def("_iota", ops::iota, "graph"_a, "shape"_a, "value"_a, "dtype"_a,
        "`value` is made of `_axes(shape)`.");
}

void bind_indexing(nb::module_& m) {
  m.def("gather", gather, "x"_a, "axis"_a, "index"_a);
  m.def("index_select", index_select, "x"_a, "axis"_a, "index"_a);
  m.def("embedding", embedding, "ids"_a, "weight"_a);
  m.def("scatter", scatter, "x"_a, "axis"_a, "index"_a, "source"_a);
  m.def("scatter_add", scatter_add, "x"_a, "axis"_a, "index"_a, "source"_a);
  m.def("index_copy", index_copy, "x"_a, "axis"_a, "index"_a, "source"_a);
  m.def("scatter_reduce", scatter_reduce, "x"_a, "axis"_a, "index"_a, "source"_a, "reduction"_a,
        "include_self"_a = true);
  m.def(
      "_add_by_sorting",
      [](const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
        return ops::scatter_by_sorting(x, axis, index, source, std::plus<>(), true);
      },
      "x"_a, "axis"_a, "index"_a, "source"_a,
      "`scatter_add` with no serial loop. The index may be broadcast.");
  m.def(
      "_multiply_by_sorting",
      [](const Tensor& x, int axis, const Tensor& index, const Tensor& source, bool include_self) {
        return ops::scatter_by_sorting(x, axis, index, source, std::multiplies<>(), include_self);
      },
      "x"_a, "axis"_a, "index"_a, "source"_a, "include_self"_a, "The same for a product.");
  m.def("_typical", typical, "size"_a);
  m.def("index_add", index_add, "x"_a, "axis"_a, "index"_a, "source"_a);
  m.def("index_fill", index_fill, "x"_a, "axis"_a, "index"_a, "value"_a);
  m.def("masked_scatter", masked_scatter, "x"_a, "mask"_a, "source"_a);
  m.def("one_hot", one_hot, "ids"_a, "classes"_a);
  m.def(
      "index", [](const Tensor& x, Subscripts indices) { return index(x, all_given(indices)); },
      "x"_a, "indices"_a);
  m.def(
      "index_put",
      [](const Tensor& x, Subscripts indices, const Tensor& values, bool accumulate) {
        return index_put(x, all_given(indices), values, accumulate);
      },
      "x"_a, "indices"_a, "values"_a, "accumulate"_a = false);
}

}  // namespace snell::python
