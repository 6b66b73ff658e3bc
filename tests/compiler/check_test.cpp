// The option `check`: it names a kernel that is wrong, and passes those that are right.
#include "compile/checker.hpp"
#include "devices.hpp"
#include "host_cuda.hpp"
#include "matrix_graphs.hpp"
#include "random_schedules.hpp"
#include "runtime/binaries.hpp"
#include "runtime_support.hpp"
#include "search/search.hpp"
#include "tampering.hpp"

namespace snell {
namespace {

using namespace runtime_support;

/// Another device, except that a launch may multiply one f32 of its memory by 1.01 afterwards.
class SpoilingBackend : public Backend {
 public:
  explicit SpoilingBackend(const Device& device) : real_(device.backend()) {}

  /// The element of a buffer that every launch which uses the buffer spoils.
  void spoil(const Buffer& buffer, int64_t element) { victim_ = {buffer.data(), element}; }
  void spoil_nothing() { victim_.reset(); }
  void spoil_every_first_argument() { victim_ = {nullptr, 0}; }

  std::string name() const override { return real_->name(); }
  std::string description() const override { return real_->description(); }
  std::string compiler() const override { return real_->compiler(); }
  const Target& target() const override { return real_->target(); }
  double bandwidth() override { return real_->bandwidth(); }
  bool shares_host_memory() const override { return real_->shares_host_memory(); }
  size_t free_bytes() override { return real_->free_bytes(); }
  std::shared_ptr<void> allocate(size_t bytes) override { return real_->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { real_->copy(to, from, bytes); }
  std::string compile(const std::string& source) const override { return real_->compile(source); }
  std::shared_ptr<const Function> load(const std::string& binary) override {
    return real_->load(binary);
  }
  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    return std::make_unique<Run>(*this, std::move(calls));
  }

 private:
  struct Run : Batch {
    Run(SpoilingBackend& on, std::vector<Call> list) : backend(on), calls(std::move(list)) {}
    double run(bool) override {
      backend.real_->record(calls)->run();
      if (!backend.victim_) return 0;
      const auto [buffer, element] = *backend.victim_;
      const std::vector<uint64_t>& arguments = calls.back().arguments;
      const uint64_t start = buffer ? reinterpret_cast<uintptr_t>(buffer) : arguments[0];
      if (std::ranges::count(arguments, start) == 0) return 0;
      float value = 0;
      backend.copy(&value, reinterpret_cast<float*>(start) + element, sizeof(value));
      value *= 1.01F;
      backend.copy(reinterpret_cast<float*>(start) + element, &value, sizeof(value));
      return 0;
    }
    SpoilingBackend& backend;
    std::vector<Call> calls;
  };

  std::shared_ptr<Backend> real_;
  std::optional<std::pair<void*, int64_t>> victim_;
};

class Checked : public testing::TestWithParam<Device> {
 protected:
  const std::shared_ptr<SpoilingBackend> backend_ = std::make_shared<SpoilingBackend>(GetParam());
  const Device device_{backend_};
  const CompileOptions checking_{.device = device_, .check = true};
};
INSTANTIATE_TEST_SUITE_P(On, Checked, testing::ValuesIn(test_devices()), device_label);

TEST_P(Checked, OneWrongElementIsNamedHoweverTheProgramIsRun) {
  const Buffer memory = waves({96, 256}).to(device_);
  Graph graph;
  const Tensor x = graph.state("x", memory);
  graph.update(x, x * x + 1);
  const Program program = compile(graph, checking_);
  const std::function<void()> ways[] = {[&] { program.run(); }, [&] { program.start()(); },
                                        [&] { program.issue({}); }};
  for (const auto& run : ways) EXPECT_NO_THROW(run());
  backend_->spoil(memory, 12345);
  for (const auto& run : ways)
    EXPECT_THAT(run, throws("kernel " + program.report().kernels.at(0).name, "[48, 57] of 'x'"));
  EXPECT_NO_THROW(compile(graph, {.device = device_}).run());
}

TEST_P(Checked, ScattersScansAndProductsAreChecked) {
  const Buffers inputs = {{"x", waves({6, 64})},
                          {"rows", Buffer(std::vector{4, 0, 4, 2, 0, 4}, {6})}};
  for (int kind = 0; kind < 4; kind++) {
    SCOPED_TRACE(kind);
    const Buffer memory = waves({6, 64}, 1).to(device_);
    Graph graph;
    const Tensor x = graph.input("x", {6, 64});
    const Tensor rows = graph.input("rows", {6}, DType::I32);
    const Tensor table = graph.state("table", memory);
    graph.update(table, kind == 0   ? index_copy(table, 0, rows, x)
                        : kind == 1 ? scatter_add(table, 0, expand(unsqueeze(rows, 1), {6, 64}), x)
                        : kind == 2 ? cumsum(x, 1)
                                    : matmul(x, graph.constant(waves({64, 64}, 2))));
    const Program program = compile(graph, checking_);
    EXPECT_NO_THROW(program.run(inputs));
    backend_->spoil(memory, 4 * 64 + 33);
    EXPECT_THAT([&] { program.run(inputs); }, throws("deviates", "[4, 33] of 'table'"));
    backend_->spoil_nothing();
  }
}

TEST_P(Checked, AKernelThatRunsAtLoadIsChecked) {
  Graph graph;
  graph.output("y", graph.input("x", {8}) + sum(exp(graph.constant(waves({8, 64}))), 1));
  EXPECT_NO_THROW(compile(graph, checking_));
  backend_->spoil_every_first_argument();
  EXPECT_THAT([&] { compile(graph, checking_); }, throws("deviates"));
}

TEST_P(Checked, WhatRoundingExplainsPasses) {
  Graph graph;
  const Tensor x = graph.input("x", {16, 200});
  const Tensor rows = sum(x, 1);
  graph.output("cancelled", (x + 1e4) - 1e4);
  graph.output("overflowed", exp(x * 100) / (exp(x * 100) + 1));
  graph.output("logarithm", log(x));
  graph.output("half", to(x * 7e4, DType::F16));
  graph.output("steps", floor(x / 0.1 * 0.1 * 8));
  graph.output("tied", argmax(x * 3 - x - x - x, 1));
  graph.output("centred", x - unsqueeze(rows, 1) / 200);
  const Program program = compile(graph, checking_);
  std::vector<double> values = waves({16, 200}).to_doubles();
  std::fill_n(values.begin(), 200, 0.375);
  const double scales[] = {1, 1e-25, 1e25, 1e38, INFINITY, NAN};
  for (size_t i = 0; i < values.size(); i++) values[i] *= i < 1200 ? scales[i / 200] : 1;
  EXPECT_NO_THROW(program.run({{"x", Buffer::from_doubles(DType::F32, {16, 200}, values)}}));
}

TEST(Check, HalvesAndTf32OnMatrixInstructionsPass) {
  const ScopedVariable check("SNELL_CHECK", "1");
  Target target = host_cuda().backend()->target();
  target.allows_tf32 = true;
  for (const DType type : {DType::BF16, DType::F32}) {
    const RandomGraph random = matrix_graph("computed_queries", type, host_cuda());
    RandomSchedules schedules(random.graph, target, 0, "matrix");
    ASSERT_TRUE(schedules.uses("matrix"));
    EXPECT_NO_THROW(schedules.runner(host_cuda(), true)(random.inputs(3)));
  }
}

TEST(Check, ASumWhoseErrorGrowsWithItsLengthDeviates) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, replace_kernel(R"(
      for (int j = 0; j < 16; j++) y[j] = 0;
      for (int i = 0; i < 16000000; i++) y[i % 16] = y[i % 16] + x[i];)"));
  Graph graph;
  graph.output("y", sum(graph.input("x", {1000000, 16}), 0));
  compiler.arm();
  const Program program = compile(
      graph, {.device = Device("cpu", 1), .steering = {.rules_off = {"split"}}, .check = true});
  const Buffer x(std::vector<float>(16000000, 100.5), {1000000, 16});
  EXPECT_THAT([&] { program.run({{"x", x}}); }, throws("deviates", "should be 100500000"));
}

TEST(Check, TheVariableTurnsItOnForCompiledFilesToo) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, replace_kernel("work(); y[0] = 9;"));
  compiler.arm();
  const Squares squares;
  compile(squares.graph, {.device = Device("cpu", 1)}).save(cache.folder / "file");
  const std::function<void()> runs[] = {
      [&] { compile(squares.graph, {.device = Device("cpu", 1)}).run(squares.inputs); },
      [&] { Program::load(cache.folder / "file", "cpu", 1).run(squares.inputs); }};
  for (const auto& run : runs) {
    const ScopedVariable off("SNELL_CHECK", "0");
    EXPECT_NO_THROW(run());
    const ScopedVariable on("SNELL_CHECK", "1");
    EXPECT_THAT(run, throws("p0[0, 0] of 'y' is 9, and should be 1 "));
    const ScopedVariable neither("SNELL_CHECK", "yes");
    EXPECT_THAT(run, throws("SNELL_CHECK must be 0 or 1, not 'yes'"));
  }
}

/// One kernel whose one result takes 4e8 terms: the sum of all distances between two lists.
struct AllDistances {
  static constexpr int64_t length = 20000;

  AllDistances(const Device& device, StepRunner checker) : space(device.backend()->target()) {
    Graph graph;
    const Tensor distances = abs(graph.input("a", {length, 1}) - graph.input("b", {1, length}));
    graph.output("y", sum(sqrt(sum(distances, 1)), 0));
    Plan plan = make_plan(graph, [](const Kernel&) { return 1.0; });
    EXPECT_EQ(plan.steps.size(), 1u);
    const Step& step = plan.steps.at(0);
    Selection& first = selections[step.hash] = {space.first(step)};
    first.draft = space.draft(step, first.candidate);
    for (const Source& launch : first.draft.launches)
      first.binaries.push_back(get_binaries(*device.backend(), {launch.text})[0]);
    std::map<Hash, Routine> routines = {
        {step.hash, first.draft.load(*device.backend(), first.binaries)}};
    executable.emplace(std::move(plan), device, std::move(routines), std::move(checker));
  }

  Space space;
  Selections selections;
  std::optional<Executable> executable;
};

TEST(Check, NoKernelIsTooLargeToCheck) {
  const auto backend = std::make_shared<SpoilingBackend>(Device("cpu"));
  const Device device(backend);
  AllDistances kernel(device, make_checker(device, backend->target()));
  const Buffers inputs = {{"a", waves({AllDistances::length, 1})},
                          {"b", waves({1, AllDistances::length}, 1)}};
  EXPECT_NO_THROW(kernel.executable->run(inputs, {}));
  backend->spoil_every_first_argument();
  EXPECT_THAT([&] { kernel.executable->run(inputs, {}); }, throws("deviates"));
}

TEST(Search, NoKernelIsTooLargeToSearch) {
  const EmptyCache cache;
  const Device device("cpu");
  AllDistances kernel(device, {});
  Results results(device.backend()->target().kind);
  const SearchProgress progress = search(*kernel.executable, kernel.space, kernel.selections,
                                         results, search_for(1, device), device);
  EXPECT_GE(progress.measured, 1);
  EXPECT_EQ(progress.dropped, 0);
}

}  // namespace
}  // namespace snell
