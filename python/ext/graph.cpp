// Sizes, tensors and graphs.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "bindings.hpp"
#include "graph/expr.hpp"

namespace snell::python {
namespace {

void bind_dim(nb::module_& module) {
  nb::class_<Symbolic> dim(module, "Dim", "An integer expression over a graph's symbols.");
  const auto both_ways = [&](const std::string& name, Dim (*op)(const Dim&, const Dim&)) {
    const auto forward = [op](const Symbolic& a, const Dim& b) { return op(a.size, b); };
    const auto backward = [op](const Symbolic& a, const Dim& b) { return op(b, a.size); };
    dim.def(("__" + name + "__").c_str(), forward, nb::is_operator());
    dim.def(("__r" + name + "__").c_str(), backward, nb::is_operator());
  };
  both_ways("add", operator+);
  both_ways("sub", operator-);
  both_ways("mul", operator*);
  both_ways("floordiv", operator/);
  both_ways("mod", operator%);
  dim.def("__neg__", [](const Symbolic& self) { return -self.size; })
      .def(
          "__eq__", [](const Symbolic& a, const Dim& b) { return a.size == b; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Symbolic& self) { return hash(self.size); })
      .def("__repr__", [](const Symbolic& self) { return self.size.str(); })
      .def_prop_ro("min", [](const Symbolic& self) { return self.size.min(); })
      .def_prop_ro("max", [](const Symbolic& self) { return self.size.max(); });
  module.def(
      "sym_min", [](const Dim& a, const Dim& b) { return min(a, b); }, "a"_a, "b"_a);
  module.def(
      "sym_max", [](const Dim& a, const Dim& b) { return max(a, b); }, "a"_a, "b"_a);
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_dim(module);
  nb::class_<Tensor> tensor(module, "Tensor", "A value in a graph. It holds no data.");
  nb::class_<Label>(module, "Label", "Where in the user's program some work comes from.")
      .def(nb::init<std::string, std::string, std::string>(), "op"_a = "", "module"_a = "",
           "line"_a = "")
      .def_ro("op", &Label::op)
      .def_ro("module", &Label::module)
      .def_ro("line", &Label::line)
      .def("__repr__", [](const Label& self) {
        return nb::str("Label({!r}, {!r}, {!r})").format(self.op, self.module, self.line);
      });
  nb::class_<Graph>(module, "Graph", "A static tensor program.")
      .def(nb::init())
      .def(
          "symbol",
          [](Graph& self, const std::string& name, int64_t min, std::optional<int64_t> max,
             int64_t typical) { return self.symbol(name, min, max.value_or(unbounded), typical); },
          "name"_a, "min"_a = 1, "max"_a = nb::none(), "typical"_a = 0)
      .def("input", &Graph::input, "name"_a, "shape"_a, "dtype"_a.sig("DType.F32") = DType::F32)
      .def(
          "constant", [](Graph& self, nb::handle data) { return self.constant(to_buffer(data)); },
          "data"_a)
      .def(
          "state",
          [](Graph& self, const std::string& name, nb::handle data) {
            require_writable(data, "state", name);
            return self.state(name, to_buffer(data));
          },
          "name"_a, "data"_a)
      .def("update", &Graph::update, "state"_a, "value"_a)
      .def("output", &Graph::output, "name"_a, "value"_a)
      .def("require", &Graph::require, "condition"_a, "message"_a)
      .def("label", &Graph::label, "label"_a)
      .def("save", &Graph::save, "path"_a)
      .def_static("load", &Graph::load, "path"_a, "device"_a = nb::none())
      .def("__str__", &Graph::str);

  tensor.def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("graph", &Tensor::graph)
      .def("dim", &Tensor::dim)
      .def("size", &Tensor::size, "axis"_a)
      .def(
          "__bool__",
          [](const Tensor&) -> bool { fail("a tensor holds no data, so it is not true or false"); })
      .def("__repr__", [](const Tensor& self) {
        return fmt::format("Tensor({}{})", name_of(self.dtype()), to_string(self.shape()));
      });
  bind_ops(module, tensor);

  module.def(
      "interpret",
      [](const Graph& graph, const Arrays& inputs) { return interpret(graph, to_buffers(inputs)); },
      "graph"_a, "inputs"_a, "Runs a graph one primitive at a time: slow, and the reference.");
}

}  // namespace snell::python
