// The tensor API. Keyword arguments have the names that they have in C++.
#include "bindings.hpp"

namespace snell::python {
namespace {

using Maybe = const std::optional<Tensor>&;
using Unary = Tensor (*)(const Tensor&);
using Binary = Tensor (*)(const TensorLike&, const TensorLike&);
using Reduction = Tensor (*)(const Tensor&, const AxisList&, bool);
template <class Function>
using Named = std::initializer_list<std::pair<const char*, Function>>;

Tensor given(Maybe tensor) { return tensor.value_or(Tensor()); }

void bind_operators(nb::module_& module, nb::class_<Tensor>& tensor) {
  struct Operator {
    std::string method;
    const char* function;
    Binary op;
    bool reflects = true;
  };
  const Operator operators[] = {
      {"add", "add", operator+ },
       {"sub", "sub", operator- },
        {"mul", "mul", operator* },
         {"truediv", "div", operator/ }, {"floordiv", "floor_divide", floor_divide},
          {"mod", "remainder", remainder}, {"pow", "pow", pow},
          {"and", "bitwise_and", operator& },
           {"or", "bitwise_or", operator| },
            {"xor", "bitwise_xor", operator^ },
             {"lshift", "bitwise_left_shift", operator<< },
              {"rshift", "bitwise_right_shift", operator>> },
               {"eq", "eq", operator==, false},
               {"ne", "ne", operator!=, false},
               {"lt", "lt", operator<, false},
               {"le", "le", operator<=, false},
               {"gt", "gt", operator>, false},
               {"ge", "ge", operator>=, false}};
  for (const auto& [method, function, op, reflects] : operators) {
    const auto forward = [op = op](const Tensor& a, const TensorLike& b) { return op(a, b); };
    const auto backward = [op = op](const Tensor& a, const TensorLike& b) { return op(b, a); };
    module.def(function, op, "a"_a, "b"_a);
    tensor.def(("__" + method + "__").c_str(), forward, nb::is_operator());
    if (reflects) tensor.def(("__r" + method + "__").c_str(), backward, nb::is_operator());
  }
  tensor.def("__neg__", neg).def("__invert__", Unary{operator~}).def("__matmul__", matmul);
}

void bind_elementwise(nb::module_& m) {
  for (const auto& [name, op] : Named<Unary>{
           {"neg", neg},         {"abs", abs},         {"floor", floor},
           {"ceil", ceil},       {"round", round},     {"exp", exp},
           {"exp2", exp2},       {"log", log},         {"log2", log2},
           {"sin", sin},         {"cos", cos},         {"tanh", tanh},
           {"sqrt", sqrt},       {"rsqrt", rsqrt},     {"reciprocal", reciprocal},
           {"sigmoid", sigmoid}, {"silu", silu},       {"relu", relu},
           {"isnan", isnan},     {"detach", detach},   {"logical_not", logical_not},
           {"bitwise_not", operator~}, {"zeros_like", zeros_like}, {"ones_like", ones_like}})
    m.def(name, op, "x"_a);
  for (const auto& [name, op] :
       Named<Binary>{{"fmod", fmod}, {"maximum", maximum}, {"minimum", minimum}})
    m.def(name, op, "a"_a, "b"_a);
  m.def("logical_and", logical_and, "a"_a, "b"_a);
  m.def("logical_or", logical_or, "a"_a, "b"_a);
  m.def("to", to, "x"_a, "dtype"_a);
  m.def("bitcast", bitcast, "x"_a, "dtype"_a);
  m.def("clamp", clamp, "x"_a, "min"_a = nb::none(), "max"_a = nb::none());
  m.def("gelu", gelu, "x"_a, "approximate"_a = "none");
  m.def("where", where, "condition"_a, "a"_a, "b"_a);
  m.def("masked_fill", masked_fill, "x"_a, "mask"_a, "value"_a);
  m.def("tril", tril, "x"_a, "diagonal"_a = 0);
  m.def("triu", triu, "x"_a, "diagonal"_a = 0);
  m.def("full", full, "graph"_a, "shape"_a, "value"_a, "dtype"_a = nb::none());
  m.def("full_like", full_like, "x"_a, "value"_a);
  m.def("arange", nb::overload_cast<const Graph&, const Dim&, const Dim&, int64_t, DType>(arange),
        "graph"_a, "start"_a, "end"_a, "step"_a = 1, "dtype"_a.sig("DType.I64") = DType::I64);
}

void bind_views(nb::module_& m) {
  m.def("reshape", reshape, "x"_a, "shape"_a);
  m.def("flatten", flatten, "x"_a, "first_axis"_a = 0, "last_axis"_a = -1);
  m.def("unflatten", unflatten, "x"_a, "axis"_a, "sizes"_a);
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
  m.def("pad", pad, "x"_a, "widths"_a, "value"_a = 0);
  m.def("cat", cat, "tensors"_a, "axis"_a = 0);
  m.def("stack", stack, "tensors"_a, "axis"_a = 0);
  m.def("split_with_sizes", split_with_sizes, "x"_a, "sizes"_a, "axis"_a = 0);
  m.def("gather", gather, "x"_a, "axis"_a, "index"_a);
  m.def("index_select", index_select, "x"_a, "axis"_a, "index"_a);
  m.def("embedding", embedding, "ids"_a, "weight"_a);
  m.def("scatter", scatter, "x"_a, "axis"_a, "index"_a, "source"_a);
  m.def("scatter_add", scatter_add, "x"_a, "axis"_a, "index"_a, "source"_a);
  m.def("index_copy", index_copy, "x"_a, "axis"_a, "index"_a, "source"_a);
}

void bind_reductions(nb::module_& m) {
  for (const auto& [name, op] : Named<Reduction>{{"sum", sum},
                                                 {"mean", mean},
                                                 {"amax", amax},
                                                 {"amin", amin},
                                                 {"any", any},
                                                 {"all", all},
                                                 {"logsumexp", logsumexp}})
    m.def(name, op, "x"_a, "axes"_a = nb::tuple(), "keepdim"_a = false);
  m.def("var", var, "x"_a, "axes"_a = nb::tuple(), "correction"_a = 1, "keepdim"_a = false);
  m.def("argmax", argmax, "x"_a, "axis"_a = nb::none(), "keepdim"_a = false);
  m.def("argmin", argmin, "x"_a, "axis"_a = nb::none(), "keepdim"_a = false);
  m.def("cumsum", cumsum, "x"_a, "axis"_a, "dtype"_a = nb::none());
  m.def("cumprod", cumprod, "x"_a, "axis"_a, "dtype"_a = nb::none());
  m.def("softmax", softmax, "x"_a, "axis"_a);
  m.def("log_softmax", log_softmax, "x"_a, "axis"_a);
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
}

}  // namespace

void bind_ops(nb::module_& module, nb::class_<Tensor>& tensor) {
  bind_operators(module, tensor);
  bind_elementwise(module);
  bind_views(module);
  bind_reductions(module);
  bind_layers(module);
}

}  // namespace snell::python
