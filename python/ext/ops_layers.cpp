// Reductions, layers, and ops on windows.
#include "ops.hpp"

namespace snell::python {

using Reduction = Tensor (*)(const Tensor&, const AxisList&, bool);
using Pick = ValuesAndIndices (*)(const Tensor&, int, bool);

void bind_reductions(nb::module_& m) {
  for (const auto& [name, op] : Named<Reduction>{{"sum", sum},
                                                 {"prod", prod},
                                                 {"mean", mean},
                                                 {"amax", amax},
                                                 {"amin", amin},
                                                 {"any", any},
                                                 {"all", all},
                                                 {"logsumexp", logsumexp}})
    m.def(name, op, "x"_a, "axes"_a = nb::tuple(), "keepdim"_a = false);
  m.def("var", var, "x"_a, "axes"_a = nb::tuple(), "correction"_a = 1.0, "keepdim"_a = false);
  m.def("argmax", argmax, "x"_a, "axis"_a = nb::none(), "keepdim"_a = false);
  m.def("argmin", argmin, "x"_a, "axis"_a = nb::none(), "keepdim"_a = false);
  m.def("cumsum", cumsum, "x"_a, "axis"_a, "dtype"_a = nb::none());
  m.def("cumprod", cumprod, "x"_a, "axis"_a, "dtype"_a = nb::none());
  m.def("softmax", softmax, "x"_a, "axis"_a);
  m.def("log_softmax", log_softmax, "x"_a, "axis"_a);
  m.def("stddev", stddev, "x"_a, "axes"_a = nb::tuple(), "correction"_a = 1.0, "keepdim"_a = false);
  m.def("vector_norm", vector_norm, "x"_a, "order"_a = 2.0, "axes"_a = nb::tuple(),
        "keepdim"_a = false);
  for (const auto& [name, op] : Named<Pick>{{"max", max}, {"min", min}})
    m.def(name, op, "x"_a, "axis"_a, "keepdim"_a = false);
  m.def("cummax", cummax, "x"_a, "axis"_a);
  m.def("cummin", cummin, "x"_a, "axis"_a);
  m.def("logcumsumexp", logcumsumexp, "x"_a, "axis"_a);
  m.def("sort", sort, "x"_a, "axis"_a = -1, "descending"_a = false);
  m.def("argsort", argsort, "x"_a, "axis"_a = -1, "descending"_a = false);
  m.def("topk", topk, "x"_a, "k"_a, "axis"_a = -1, "largest"_a = true);
  m.def("kthvalue", kthvalue, "x"_a, "k"_a, "axis"_a = -1, "keepdim"_a = false);
  m.def("median", median, "x"_a, "axis"_a = -1, "keepdim"_a = false);
  m.def("searchsorted", searchsorted, "sorted"_a, "values"_a, "right"_a = false);
}

void bind_layers(nb::module_& m) {
  m.def("matmul", matmul, "a"_a, "b"_a);
  m.def(
      "linear",
      [](const Tensor& x, const Tensor& weight, Maybe bias) {
        return linear(x, weight, given(bias));
      },
      "x"_a, "weight"_a, "bias"_a = nb::none());
  m.def(
      "layer_norm",
      [](const Tensor& x, const Shape& shape, Maybe weight, Maybe bias, double eps) {
        return layer_norm(x, shape, given(weight), given(bias), eps);
      },
      "x"_a, "normalized_shape"_a, "weight"_a = nb::none(), "bias"_a = nb::none(), "eps"_a = 1e-5);
  m.def(
      "scaled_dot_product_attention",
      [](const Tensor& query, const Tensor& key, const Tensor& value, Maybe mask, bool is_causal,
         std::optional<double> scale) {
        return scaled_dot_product_attention(query, key, value, {given(mask), is_causal, scale});
      },
      "query"_a, "key"_a, "value"_a, "mask"_a = nb::none(), "is_causal"_a = false,
      "scale"_a = nb::none());
  m.def("einsum", einsum, "equation"_a, "operands"_a);
  m.def(
      "rms_norm",
      [](const Tensor& x, const Shape& shape, Maybe weight, std::optional<double> eps) {
        return rms_norm(x, shape, given(weight), eps);
      },
      "x"_a, "normalized_shape"_a, "weight"_a = nb::none(), "eps"_a = nb::none());
  m.def(
      "batch_norm",
      [](const Tensor& x, Maybe mean, Maybe var, Maybe weight, Maybe bias, double eps) {
        return batch_norm(x, given(mean), given(var), given(weight), given(bias), eps);
      },
      "x"_a, "mean"_a = nb::none(), "var"_a = nb::none(), "weight"_a = nb::none(),
      "bias"_a = nb::none(), "eps"_a = 1e-5);
  m.def(
      "group_norm",
      [](const Tensor& x, const Dim& groups, Maybe weight, Maybe bias, double eps) {
        return group_norm(x, groups, given(weight), given(bias), eps);
      },
      "x"_a, "groups"_a, "weight"_a = nb::none(), "bias"_a = nb::none(), "eps"_a = 1e-5);
  m.def(
      "instance_norm",
      [](const Tensor& x, Maybe weight, Maybe bias, double eps) {
        return instance_norm(x, given(weight), given(bias), eps);
      },
      "x"_a, "weight"_a = nb::none(), "bias"_a = nb::none(), "eps"_a = 1e-5);
  m.def("normalize", normalize, "x"_a, "order"_a = 2.0, "axis"_a = 1, "eps"_a = 1e-12);
  m.def("cross_entropy", cross_entropy, "logits"_a, "target"_a, "reduction"_a = "mean",
        "ignore_index"_a = -100);
}

void bind_windows(nb::module_& m) {
  // One number stands for every axis.
  using List = const AxisList&;
  static constexpr auto each = [](List list) {
    return std::vector<int64_t>(list.axes.begin(), list.axes.end());
  };
  using Window = const std::vector<int64_t>&;
  for (const auto& [name, op] : Named<decltype(&convolution)>{{"convolution", convolution},
                                                              {"conv1d", conv1d},
                                                              {"conv2d", conv2d},
                                                              {"conv3d", conv3d}}) {
    m.def(
        name,
        [op = op](const Tensor& x, const Tensor& weight, Maybe bias, List stride, List padding,
                  List dilation, bool transposed, List output_padding, int64_t groups,
                  std::optional<bool> tf32) {
          return op(x, weight, given(bias),
                    {each(stride), each(padding), each(dilation), transposed, each(output_padding),
                     groups, tf32});
        },
        "x"_a, "weight"_a, "bias"_a = nb::none(), "stride"_a = 1, "padding"_a = 0, "dilation"_a = 1,
        "transposed"_a = false, "output_padding"_a = 0, "groups"_a = 1, "tf32"_a = nb::none());
  }
  const auto bind_max_pool = [&](const char* name, auto op) {
    m.def(
        name,
        [op](const Tensor& x, Window window, List stride, List padding, List dilation,
             bool ceil_mode) {
          return op(x, window, {each(stride), each(padding), each(dilation), ceil_mode});
        },
        "x"_a, "window"_a, "stride"_a = nb::tuple(), "padding"_a = nb::tuple(),
        "dilation"_a = nb::tuple(), "ceil_mode"_a = false);
  };
  bind_max_pool("max_pool", max_pool);
  bind_max_pool("max_pool_with_indices", max_pool_with_indices);
  m.def(
      "avg_pool",
      [](const Tensor& x, Window window, List stride, List padding, bool ceil_mode,
         bool count_include_pad, std::optional<int64_t> divisor_override) {
        return avg_pool(
            x, window,
            {each(stride), each(padding), {}, ceil_mode, count_include_pad, divisor_override});
      },
      "x"_a, "window"_a, "stride"_a = nb::tuple(), "padding"_a = nb::tuple(), "ceil_mode"_a = false,
      "count_include_pad"_a = true, "divisor_override"_a = nb::none());
  m.def("adaptive_max_pool", adaptive_max_pool, "x"_a, "size"_a);
  m.def("adaptive_max_pool_with_indices", adaptive_max_pool_with_indices, "x"_a, "size"_a);
  m.def("adaptive_avg_pool", adaptive_avg_pool, "x"_a, "size"_a);
  m.def(
      "interpolate",
      [](const Tensor& x, const Shape& size, std::string_view mode, bool align_corners,
         const std::vector<double>& scales, bool antialias) {
        return interpolate(x, size, {mode, align_corners, scales, antialias});
      },
      "x"_a, "size"_a, "mode"_a = "nearest", "align_corners"_a = false, "scales"_a = nb::tuple(),
      "antialias"_a = false);
}

}  // namespace snell::python
