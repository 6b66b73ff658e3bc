// What the PyTorch backend needs beyond the public API. Nothing here is checked: PyTorch has
// already proved the sizes, and its tensors vouch for the addresses.
#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include "bindings.hpp"
#include "compile/program.hpp"
#include "ops/moments.hpp"
#include "ops/promotion.hpp"
#include "snell/origin.hpp"

namespace snell::python {
namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

/// Runs of a program for one set of sizes, on a framework's tensors.
class Launch {
 public:
  /// `empty(*outputs[i])` makes an output, `empty(*bytes(n))` makes n bytes, and `address(tensor)`
  /// gives where a tensor starts.
  Launch(Program program, std::vector<int64_t> symbols, std::vector<nb::tuple> outputs,
         nb::callable empty, const nb::callable& bytes, nb::callable address)
      : program_(std::move(program)),
        symbols_(std::move(symbols)),
        outputs_(std::move(outputs)),
        empty_(std::move(empty)),
        address_(std::move(address)),
        on_host_(program_.device().is_cpu()),
        checks_indices_(program_.checks_indices()) {
    const size_t scratch_bytes = program_.scratch_bytes(symbols_);
    if (scratch_bytes > (on_host_ ? stack_bytes : 0)) scratch_ = bytes(scratch_bytes);
    if (checks_indices_ && !on_host_) outputs_.push_back(nb::tuple(bytes(1)));
  }

  /// Gives the outputs. If the program checks its data, one more item follows: on a GPU the byte
  /// `in_range`, and on the host the number of the check that failed, or None. Does nothing and
  /// gives none if an input is not aligned.
  std::optional<nb::list> issue(const nb::tuple& inputs, uintptr_t stream, uintptr_t team) const {
    Invocation invocation{.symbols = symbols_,
                          .stream = pointer(stream),
                          .team = reinterpret_cast<Team>(pointer(team))};
    invocation.inputs.reserve(inputs.size());
    for (const nb::handle input : inputs) {
      const uintptr_t start = address(input);
      if (!on_host_ && start % gpu_alignment != 0) return std::nullopt;
      invocation.inputs.push_back(pointer(start));
    }
    nb::list results;
    for (const nb::tuple& output : outputs_) {
      const nb::object result = make(output);
      results.append(result);
      invocation.outputs.push_back(pointer(address(result)));
    }
    bool passed = true;
    int32_t failed_check = 0;
    if (on_host_) {
      invocation.in_range = &passed;
      invocation.failed_check = &failed_check;
    } else if (checks_indices_) {
      invocation.in_range = invocation.outputs.back();
      invocation.outputs.pop_back();
    }
    alignas(64) std::byte stack[stack_bytes];
    const nb::object scratch = scratch_ ? make(scratch_) : nb::object();
    invocation.scratch = scratch ? pointer(address(scratch)) : on_host_ ? stack : nullptr;
    {
      const nb::gil_scoped_release release;
      program_.issue(invocation);
    }
    if (checks_indices_ && on_host_) results.append(passed ? nb::none() : nb::cast(failed_check));
    return results;
  }

  static constexpr uintptr_t gpu_alignment = 16;

 private:
  /// For so little scratch, allocating would take longer than the run.
  static constexpr size_t stack_bytes = 4096;

  uintptr_t address(nb::handle tensor) const { return nb::cast<uintptr_t>(address_(tensor)); }
  nb::object make(nb::handle arguments) const {
    PyObject* made = PyObject_CallObject(empty_.ptr(), arguments.ptr());
    if (!made) throw nb::python_error();
    return nb::steal(made);
  }

  Program program_;
  std::vector<int64_t> symbols_;
  std::vector<nb::tuple> outputs_;
  nb::object scratch_;
  nb::callable empty_, address_;
  bool on_host_, checks_indices_;
};

std::map<int, Shape> stored_shapes(const Graph& graph, const std::vector<std::string>& weights,
                                   const Device& device, bool tf32) {
  const nb::gil_scoped_release release;
  const std::vector<bool> stored =
      stored_nodes(graph, {weights.begin(), weights.end()}, {.device = device, .tf32 = tf32});
  std::map<int, Shape> shapes;
  for (int id = 0; id < std::ssize(stored); id++) {
    if (stored[id]) shapes[id] = GraphAccess::data(graph).nodes[id].shape;
  }
  return shapes;
}

}  // namespace

void bind_lowering(nb::module_& module) {
  module.def("_axes", make_axes, "shape"_a, "An index for each axis, to make a view's index from.");
  module.def("_view", ops::view, "x"_a, "shape"_a, "index"_a,
             "result[axes] = x[index], where `index` is made of `_axes(shape)`.");
  module.def(
      "_sum_into",
      [](const Tensor& x, const Shape& shape, const std::vector<Dim>& index) {
        return ops::sum_into(shape, {index}, x);
      },
      "x"_a, "shape"_a, "index"_a,
      "result[index] += x[axes], where `index` is made of `_axes(x.shape)`.");
  module.def("_as_type", ops::as_type, "x"_a, "dtype"_a, "A cast that the user did not write.");
  module.def("_unscaled_var", ops::unscaled_var, "x"_a, "axes"_a, "correction"_a, "keepdim"_a);
  module.def("_unit_of_elements", ops::unit_of_elements, "x"_a, "axes"_a,
             "The largest magnitude along the sorted axes, rounded down to a power of two.");
  module.def("_rounded_div", ops::rounded_div, "a"_a, "b"_a, "down"_a);
  module.def(
      "_moments",
      [](const Tensor& x, const AxisList& given) {
        const std::vector<int> axes = ops::checked_axes("moments", x, given);
        const ops::Moments moments(x, axes);
        return std::tuple(moments.mean, moments.sum_of_squares / ops::count_along(x, axes));
      },
      "x"_a, "axes"_a, "The mean and the variance as the norms have them, with the axes kept.");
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
  nb::class_<Launch>(module, "_Launch")
      .def(nb::init<Program, std::vector<int64_t>, std::vector<nb::tuple>, nb::callable,
                    const nb::callable&, nb::callable>())
      .def("issue", &Launch::issue);
  module.def("_number_of", number_of);
  module.def("_node_count",
             [](const Graph& graph) { return GraphAccess::data(graph).nodes.size(); });
  module.def("_stored_shapes", stored_shapes, "graph"_a, "weights"_a, "device"_a, "tf32"_a,
             "By number, the shapes of the nodes that a plan would keep in memory.");
  module.attr("_GPU_ALIGNMENT") = Launch::gpu_alignment;
  module.def(
      "_check_messages",
      [](const Program& program) {
        return program.checks_indices() ? program.check_messages() : std::vector<std::string>();
      },
      "program"_a, "By number, why a run may fail. Empty if the program checks nothing.");
  module.def("_has_checks",
             [](const Graph& graph) { return !GraphAccess::data(graph).checks.empty(); });
  module.def("_with_guarded_updates", [](const Graph& graph) {
    Graph guarded;
    GraphAccess::data(guarded) = with_guarded_updates(GraphAccess::data(graph));
    return guarded;
  });
}

}  // namespace snell::python
