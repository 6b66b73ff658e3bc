// Compiling and running.
#include <nanobind/stl/map.h>

#include "bindings.hpp"

namespace snell::python {
namespace {

Program compile_graph(const Graph& graph, double search_seconds,
                      const std::optional<Device>& device, bool libraries, bool tf32,
                      int activation_bits, std::optional<size_t> memory_limit,
                      const std::optional<Arrays>& examples, bool check) {
  const auto uninterrupted = [](const SearchProgress&) {
    const nb::gil_scoped_acquire acquire;
    return !PyErr_Occurred() && PyErr_CheckSignals() == 0;
  };
  const CompileOptions options{.search = std::chrono::duration<double>(search_seconds),
                               .device = device,
                               .libraries = libraries,
                               .tf32 = tf32,
                               .activation_bits = activation_bits,
                               .memory_limit = memory_limit,
                               .examples = examples ? to_buffers(*examples) : Buffers(),
                               .on_progress = uninterrupted,
                               .check = check};
  Program program;
  {
    const nb::gil_scoped_release release;
    program = compile(graph, options);
  }
  if (PyErr_Occurred()) throw nb::python_error();
  return program;
}

Buffers run(const Program& program, const std::optional<Arrays>& inputs,
            const std::optional<Arrays>& outputs) {
  const Buffers given = inputs ? to_buffers(*inputs) : Buffers();
  const Buffers wanted = outputs ? to_buffers(*outputs) : Buffers();
  for (const auto& [name, buffer] : wanted)
    require_writable((*outputs)[name.c_str()], "output", name);
  const nb::gil_scoped_release release;
  return program.run(given, wanted);
}

Report measure(const Program& program, const std::optional<Arrays>& examples) {
  const Buffers given = examples ? to_buffers(*examples) : Buffers();
  const nb::gil_scoped_release release;
  return program.measure(given);
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<KernelReport>(module, "KernelReport", "One launch of a program.")
      .def_ro("name", &KernelReport::name)
      .def_ro("count", &KernelReport::count)
      .def_ro("terms", &KernelReport::terms)
      .def_ro("tiles", &KernelReport::tiles)
      .def_ro("rules", &KernelReport::rules)
      .def_ro("schedule", &KernelReport::schedule)
      .def_ro("estimated_seconds", &KernelReport::estimated_seconds)
      .def_ro("measured_seconds", &KernelReport::measured_seconds)
      .def_ro("deviation", &KernelReport::deviation)
      .def_ro("limit_seconds", &KernelReport::limit_seconds)
      .def_ro("source", &KernelReport::source)
      .def_ro("labels", &KernelReport::labels)
      .def_ro("missed_by_search", &KernelReport::missed_by_search)
      .def_prop_ro("total_seconds", &KernelReport::total_seconds)
      .def_prop_ro("origin", &KernelReport::origin)
      .def("__repr__", [](const KernelReport& self) { return "KernelReport(" + self.name + ")"; });

  nb::class_<Report>(module, "ProgramReport", "A program's kernels. Printing it explains them.")
      .def_ro("kernels", &Report::kernels)
      .def_ro("launches", &Report::launches)
      .def_ro("scratch_bytes", &Report::scratch_bytes)
      .def("summary", &Report::summary, "most"_a = 20)
      .def("__str__", [](const Report& self) { return self.str(); });

  nb::class_<Program>(module, "Program", "A compiled graph.")
      .def("run", run, "inputs"_a = nb::none(), "outputs"_a = nb::none())
      .def("report", &Program::report)
      .def("measure", measure, "examples"_a = nb::none())
      .def_prop_ro("device", &Program::device);

  module.def("compile", compile_graph, "graph"_a, nb::kw_only(), "search_seconds"_a = 0.0,
             "device"_a = nb::none(), "libraries"_a = true, "tf32"_a = false,
             "activation_bits"_a = 0, "memory_limit"_a = nb::none(), "examples"_a = nb::none(),
             "check"_a = false);
}

}  // namespace snell::python
