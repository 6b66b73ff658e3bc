// Each prelude's scalar functions mean what the interpreter's do, on the values where
// implementations differ, one at a time and in whole registers or packs.
#include <cfloat>
#include <cmath>

#include "devices.hpp"
#include "ops/primitives.hpp"
#include "random_schedules.hpp"
#include "runtime/binaries.hpp"

namespace snell {
namespace {

using enum DType;

constexpr int64_t edge_count = 24;

std::vector<Scalar> edges_of(DType type) {
  std::vector<Scalar> edges;
  for (const double x : {0.0, 1.0, -1.0, 2.0, 3.0, -7.0, 8.0, 15.0, 16.0, 31.0, 32.0, 64.0, 127.0})
    edges.push_back(make_scalar(type, x));
  if (is_float(type)) {
    for (const double x : {-0.0, 0.5, -2.5, 0.1, 3e-7, -200.0, 65519.0, double{FLT_MAX}})
      edges.push_back(make_scalar(type, x));
    for (const double x : {INFINITY, -INFINITY, NAN}) edges.push_back(make_scalar(type, x));
  }
  for (const int bits : {8, 16, 32, 64}) {
    const uint64_t top = uint64_t{1} << (bits - 1);
    for (const uint64_t x : {top, top - 1, top + 1})
      edges.push_back(fit(type, {static_cast<int64_t>(x)}));
  }
  edges.resize(edge_count);
  return edges;
}

/// "a" and "b" hold every pair of edges, and "fits" holds numbers that every integer type has.
Buffers inputs_of(DType type) {
  const std::vector<Scalar> edges = edges_of(type);
  Buffers inputs;
  for (const char* name : {"a", "b", "fits"})
    inputs[name] = Buffer(type, {edge_count * edge_count});
  for (int64_t i = 0; i < edge_count * edge_count; i++) {
    write_element(type, inputs["a"].data(), i, edges[i / edge_count]);
    write_element(type, inputs["b"].data(), i, edges[i % edge_count]);
    write_element(type, inputs["fits"].data(), i, make_scalar(type, static_cast<double>(i) / 5));
  }
  return inputs;
}

/// An output for each function and each cast, named after it.
Graph every_function(DType type) {
  Graph graph;
  const Shape shape = {edge_count * edge_count};
  const Tensor a = graph.input("a", shape, type);
  const Tensor b = graph.input("b", shape, type);
  const Tensor fits = graph.input("fits", shape, type);
  const auto excluded = is_float(type) ? OpInfo::Domain::Integer : OpInfo::Domain::Float;
  for (int id = 0; id <= static_cast<int>(Op::Rsqrt); id++) {
    const auto op = static_cast<Op>(id);
    if (info(op).domain == excluded || op == Op::Cast || op == Op::Bitcast) continue;
    std::vector<Tensor> operands = {ops::map(Op::LessThan, {b, a}), a, b};
    operands.erase(operands.begin(), operands.end() - info(op).arity);
    graph.output(std::string(info(op).name), ops::map(op, operands));
  }
  for (int id = 0; id <= static_cast<int>(F64); id++) {
    const auto other = static_cast<DType>(id);
    const bool is_total = !is_float(type) || is_float(other) || other == Bool;
    graph.output(fmt::format("to {}", name_of(other)), to(is_total ? b : fits, other));
  }
  return graph;
}

/// Runs all the kernels as one launch, with the one schedule for each.
Buffers run_scheduled(const Graph& graph, const Device& device, const Digits& digits,
                      const Buffers& inputs) {
  Backend& backend = *device.backend();
  Plan plan = make_plan(graph, [](const Kernel&) { return 1.0; });
  Step all;
  for (const Step& step : plan.steps) {
    all.kernels.insert(all.kernels.end(), step.kernels.begin(), step.kernels.end());
    all.slots.insert(all.slots.end(), step.slots.begin(), step.slots.end());
  }
  plan.steps = {all};
  Space space(backend.target());
  Candidate candidate;
  for (const auto& kernel : all.kernels) {
    Schedule schedule(Nest(space.form(*kernel, {}), 0));
    schedule[0] = digits;
    candidate.push_back({0, {schedule}});
  }
  const Draft draft = space.draft(all, candidate);
  const Routine routine = draft.load(backend, get_binaries(backend, {draft.launches[0].text}));
  return Executable(std::move(plan), device, {{all.hash, routine}}).run(inputs, {});
}

/// A few units in the last place for what a library computes, and none for the rest. Vulkan
/// leaves as much to quotients and roots, and lets subnormals become 0.
std::vector<double> tolerances(const std::string& name, const Buffer& expected,
                               const Device& device) {
  const bool is_loose = device.name().starts_with("vulkan") && is_float(expected.dtype());
  const bool is_close = name == "log2" || name == "exp2" || name == "sin" || name == "cos" ||
                        name == "tanh" || name == "rsqrt" ||
                        (is_loose && (name == "div" || name == "recip" || name == "sqrt"));
  if (!is_close && !is_loose) return {};
  const DType type = expected.dtype();
  const double unit = type == F64           ? 0x1p-50
                      : type == F32         ? 0x1p-21
                      : type == F16         ? 0x1p-10
                      : is_byte_float(type) ? 0x1p-2
                                            : 0x1p-7;
  std::vector<double> list = expected.to_doubles();
  for (double& x : list)
    x = is_loose && x != 0 && std::abs(x) < FLT_MIN ? std::abs(x)
        : is_close && std::isfinite(x)              ? std::abs(x) * unit
                                                    : 0;
  return list;
}

using Prelude = ::testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(EveryType, Prelude, ::testing::Range(0, static_cast<int>(F64) + 1),
                         [](const auto& info) {
                           return std::string(name_of(static_cast<DType>(info.param)));
                         });

TEST_P(Prelude, AgreesWithTheInterpreterOnEdgeValues) {
  const auto type = static_cast<DType>(GetParam());
  const Graph graph = every_function(type);
  const Buffers inputs = inputs_of(type);
  const Buffers expected = interpret(graph, inputs);
  std::vector<Device> devices = test_devices();
  // Arm's own lines in the prelude are those that widen these.
  if (devices.size() > 1 && (type == F16 || type == I8 || type == U8 || type == I16))
    std::ranges::copy(devices_of_kind("neon"), std::back_inserter(devices));
  for (const Device& device : devices) {
    const Target& target = device.backend()->target();
    const Digits wide{.lanes = target.lanes, .vector = target.lanes_are_threads ? 4 : 1};
    for (const Digits& digits : {Digits{.serial = 64}, wide}) {
      for (const auto& [name, actual] : run_scheduled(graph, device, digits, inputs)) {
        EXPECT_TRUE(matches(actual, expected.at(name), tolerances(name, expected.at(name), device)))
            << name << " on " << device.name() << " with " << digits.lanes << " lane(s)";
      }
    }
  }
}

}  // namespace
}  // namespace snell
