#include "bindings.hpp"

NB_MODULE(_core, module) {
  using namespace snell;
  using namespace snell::python;
  module.attr("_VERSION") = SNELL_VERSION;
  // Compiled functions are usually still alive when the interpreter exits.
  nb::set_leak_warnings(false);

  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<OutOfMemory> out_of_memory(module, "OutOfMemory", error);
  const nb::exception<InternalError> internal_error(module, "InternalError", error);

  bind_buffer(module);
  bind_graph(module);
  bind_program(module);
  bind_training(module);
  bind_lowering(module);
}
