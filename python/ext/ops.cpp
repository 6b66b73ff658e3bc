// Operators, elementwise ops and creation.
#include "ops.hpp"

namespace snell::python {
namespace {

using Unary = Tensor (*)(const Tensor&);
using Binary = Tensor (*)(const TensorLike&, const TensorLike&);

void bind_operators(nb::module_& module, nb::class_<Tensor>& tensor) {
  struct Operator {
    std::string method;
    const char* function;
    Binary op;
    bool reflects = true;
  };
  // clang-format off
  const Operator operators[] = {
      {"add", "add", operator+}, {"sub", "sub", operator-}, {"mul", "mul", operator*},
      {"truediv", "div", operator/}, {"floordiv", "floor_divide", floor_divide},
      {"mod", "remainder", remainder}, {"pow", "pow", pow}, {"and", "bitwise_and", operator&},
      {"or", "bitwise_or", operator|}, {"xor", "bitwise_xor", operator^},
      {"lshift", "bitwise_left_shift", operator<<}, {"rshift", "bitwise_right_shift", operator>>},
      {"eq", "eq", operator==, false}, {"ne", "ne", operator!=, false},
      {"lt", "lt", operator<, false}, {"le", "le", operator<=, false},
      {"gt", "gt", operator>, false}, {"ge", "ge", operator>=, false}};
  // clang-format on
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
  // clang-format off
  const Named<Unary> unary = {
      {"neg", neg}, {"abs", abs}, {"sign", sign}, {"square", square}, {"floor", floor},
      {"ceil", ceil}, {"trunc", trunc}, {"frac", frac}, {"round", round}, {"exp", exp},
      {"exp2", exp2}, {"expm1", expm1}, {"log", log}, {"log2", log2}, {"log10", log10},
      {"log1p", log1p}, {"sin", sin}, {"cos", cos}, {"tan", tan}, {"asin", asin}, {"acos", acos},
      {"atan", atan}, {"sinh", sinh}, {"cosh", cosh}, {"tanh", tanh}, {"asinh", asinh},
      {"acosh", acosh}, {"atanh", atanh}, {"sqrt", sqrt}, {"rsqrt", rsqrt},
      {"reciprocal", reciprocal}, {"erf", erf}, {"erfc", erfc}, {"erfinv", erfinv},
      {"lgamma", lgamma}, {"digamma", digamma}, {"sigmoid", sigmoid}, {"silu", silu},
      {"relu", relu}, {"logsigmoid", logsigmoid}, {"mish", mish}, {"hardsigmoid", hardsigmoid},
      {"hardswish", hardswish}, {"isnan", isnan}, {"isinf", isinf}, {"isfinite", isfinite},
      {"signbit", signbit}, {"logical_not", logical_not}, {"detach", detach},
      {"widen", widen}, {"zeros_like", zeros_like}, {"ones_like", ones_like}};
  const Named<Binary> binary = {
      {"fmod", fmod}, {"maximum", maximum}, {"minimum", minimum}, {"fmax", fmax}, {"fmin", fmin},
      {"copysign", copysign}, {"logaddexp", logaddexp}, {"xlogy", xlogy}, {"atan2", atan2},
      {"hypot", hypot}};
  // clang-format on
  for (const auto& [name, op] : unary) m.def(name, op, "x"_a);
  for (const auto& [name, op] : binary) m.def(name, op, "a"_a, "b"_a);
  m.def("bitwise_not", Unary{operator~}, "x"_a);
  m.def("logical_xor", logical_xor, "a"_a, "b"_a);
  m.def("logical_and", logical_and, "a"_a, "b"_a);
  m.def("logical_or", logical_or, "a"_a, "b"_a);
  m.def("to", to, "x"_a, "dtype"_a);
  m.def("bitcast", bitcast, "x"_a, "dtype"_a);
  m.def("clamp", clamp, "x"_a, "min"_a = nb::none(), "max"_a = nb::none());
  m.def("gelu", gelu, "x"_a, "approximate"_a = "none");
  m.def("lerp", lerp, "start"_a, "end"_a, "weight"_a);
  m.def("nan_to_num", nan_to_num, "x"_a, "nan"_a = 0.0, "posinf"_a = nb::none(),
        "neginf"_a = nb::none());
  m.def("leaky_relu", leaky_relu, "x"_a, "negative_slope"_a = 0.01);
  m.def("elu", elu, "x"_a, "alpha"_a = 1.0);
  m.def("softplus", softplus, "x"_a, "beta"_a = 1.0, "threshold"_a = 20.0);
  m.def("glu", glu, "x"_a, "axis"_a = -1);
  m.def("where", where, "condition"_a, "a"_a, "b"_a);
  m.def("masked_fill", masked_fill, "x"_a, "mask"_a, "value"_a);
  m.def("tril", tril, "x"_a, "diagonal"_a = 0);
  m.def("triu", triu, "x"_a, "diagonal"_a = 0);
}

void bind_creation(nb::module_& m) {
  const auto f32 = [] { return "dtype"_a.sig("DType.F32") = DType::F32; };
  m.def("zeros", zeros, "graph"_a, "shape"_a, f32());
  m.def("ones", ones, "graph"_a, "shape"_a, f32());
  m.def("linspace", linspace, "graph"_a, "start"_a, "end"_a, "steps"_a, f32());
  m.def("eye", eye, "graph"_a, "rows"_a, "columns"_a, f32());
  m.def("rand", rand, "shape"_a, "seed"_a, "counter"_a);
  m.def("randn", randn, "shape"_a, "seed"_a, "counter"_a);
  m.def("randint", randint, "low"_a, "high"_a, "shape"_a, "seed"_a, "counter"_a);
  m.def("randperm", randperm, "count"_a, "seed"_a, "counter"_a);
  m.def("bernoulli", bernoulli, "probabilities"_a, "seed"_a, "counter"_a);
  m.def("dropout", dropout, "x"_a, "p"_a, "seed"_a, "counter"_a);
  m.def("full", full, "graph"_a, "shape"_a, "value"_a, "dtype"_a = nb::none());
  m.def("full_like", full_like, "x"_a, "value"_a);
  m.def("arange", nb::overload_cast<const Graph&, const Dim&, const Dim&, int64_t, DType>(arange),
        "graph"_a, "start"_a, "end"_a, "step"_a = 1, "dtype"_a.sig("DType.I64") = DType::I64);
}

}  // namespace

void bind_ops(nb::module_& module, nb::class_<Tensor>& tensor) {
  bind_operators(module, tensor);
  bind_elementwise(module);
  bind_creation(module);
  bind_views(module);
  bind_indexing(module);
  bind_reductions(module);
  bind_layers(module);
  bind_windows(module);
}

}  // namespace snell::python
