// The search: what it keeps, what it survives and what it leaves alone.
#include <fmt/core.h>

#include "devices.hpp"
#include "host_cuda.hpp"
#include "runtime/system.hpp"
#include "runtime_support.hpp"
#include "snell/cache.hpp"
#include "tampering.hpp"

namespace snell {
namespace {

using namespace runtime_support;
using testing::HasSubstr;

/// A worker opens its device by name, so a model of a GPU cannot be searched.
std::vector<Device> searchable_devices() {
  std::vector<Device> devices = test_devices();
  std::erase_if(devices, [](const Device& x) { return x.name() == host_cuda().name(); });
  return devices;
}

struct Fault {
  const char* name;
  std::string tamper;
  const char* reason;
};

class BadCandidate : public testing::TestWithParam<Fault> {};

TEST_P(BadCandidate, IsDroppedAndCountedAndTheSearchGoesOn) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, GetParam().tamper);
  const ScopedVariable verbose("SNELL_DEBUG", "3");
  const Squares squares;
  int enough = INT_MAX;
  const auto two_more = [&](const SearchProgress& now) {
    compiler.arm();
    if (now.dropped > 0) enough = std::min(enough, now.measured + 2);
    return now.measured >= enough || now.dropped > 1;
  };
  const CompileOptions options = search_until(two_more, Device("cpu", 1));
  const Compiled compiled(squares.graph, options);

  const SearchProgress& search = compiled.program.report().search;
  EXPECT_EQ(search.dropped, 1);
  EXPECT_GE(search.measured, enough);
  EXPECT_THAT(compiled.warnings, HasSubstr(GetParam().reason));
  EXPECT_TRUE(agrees(squares.graph, compiled.program, squares.inputs));
  EXPECT_TRUE(agrees(squares.graph, Compiled(squares.graph, {.device = options.device}).program,
                     squares.inputs));
}

INSTANTIATE_TEST_SUITE_P(
    That, BadCandidate,
    testing::Values(
        Fault{"DoesNotBuild", "exit 1", "did not build"},
        Fault{"BuildsToNonsense",
              R"(for word; do [ "$last" = -o ] && echo no > "$word" && exit; last=$word; done)",
              "cannot load"},
        Fault{"Hangs", replace_kernel("for (;;) y[0] = 0;"), "did not finish in time"},
        Fault{"Faults", replace_kernel("__builtin_trap();"), "ended its worker"},
        Fault{"IsSlightlyWrongAtAnEdge", replace_kernel("work(); y[0] = x[0] * x[0] + 1.01f;"),
              "deviates"},
        Fault{"OverwritesItsInput", replace_kernel("x[0] = 7; work();"), "deviates"},
        Fault{"LeavesOneElementUnwritten",
              replace_kernel("const float old = y[12345]; work(); y[12345] = old;"), "unwritten"}),
    [](const auto& info) { return info.param.name; });

/// A chain that is far faster in one kernel than with each link stored.
struct Chain {
  Chain() {
    const Tensor x = graph.input("x", {256, 4096});
    graph.output("y", sum((x * x + 1) * x - 2, 1));
  }
  Graph graph;
  Buffers inputs = {{"x", waves({256, 4096})}};
};

TEST(Search, LeavesThePlanThatStoresEverythingAndRemembersTheWinner) {
  const EmptyCache cache;
  const Chain chain;
  const CompileOptions plain{.device = Device("cpu", 1), .steering = {.stores_all = true}};
  const Program first = compile(chain.graph, plain);
  EXPECT_GE(first.report().kernels.size(), 4);
  EXPECT_TRUE(agrees(chain.graph, first, chain.inputs));

  CompileOptions options = search_until(
      [](const SearchProgress& now) { return now.best_seconds < 0.5 * now.first_seconds; },
      *plain.device);
  options.steering = plain.steering;
  const Program searched = compile(chain.graph, options);
  EXPECT_GE(searched.report().search.plans, 2);
  EXPECT_EQ(searched.report().kernels.size(), 1);
  EXPECT_TRUE(agrees(chain.graph, searched, chain.inputs));
  EXPECT_EQ(compile(chain.graph, plain).report().kernels.size(), 1);
}

TEST(Search, ReplacesAFirstPlanThatIsWrong) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, replace_kernel("work(); y[0] = 9;"));
  compiler.arm();
  const Squares squares;
  const Compiled compiled(squares.graph, search_for(1, Device("cpu", 1)));
  EXPECT_EQ(compiled.program.report().search.dropped, 1);
  EXPECT_TRUE(agrees(squares.graph, compiled.program, squares.inputs));
}

TEST(Search, ReplacesAWrongFirstPlanEvenIfItIsToldToStop) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, replace_kernel("work(); y[0] = 9;"));
  compiler.arm();
  const Squares squares;
  const auto has_dropped = [](const SearchProgress& now) { return now.dropped > 0; };
  const Compiled compiled(squares.graph, search_until(has_dropped, Device("cpu", 1)));
  EXPECT_TRUE(agrees(squares.graph, compiled.program, squares.inputs));
}

TEST(Search, FailsIfTheFirstPlanIsWrongAndSoIsEveryOther) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache,
                                   "rmdir \"$here/fired\"\n" + replace_kernel("work(); y[0] = 9;"));
  compiler.arm();
  EXPECT_THAT([] { compile(Squares().graph, search_for(1, Device("cpu", 1))); },
              throws("is wrong, and nothing can replace it"));
}

class WrongOnHardData : public testing::TestWithParam<Fault> {};

TEST_P(WrongOnHardData, IsReplaced) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, GetParam().tamper);
  const ScopedVariable verbose("SNELL_DEBUG", "3");
  compiler.arm();
  Graph graph;
  graph.output("y", sum(graph.input("x", {2, 256}), 1));
  const Compiled compiled(graph, search_for(1, Device("cpu", 1)));
  EXPECT_THAT(compiled.warnings, testing::ContainsRegex(std::string("dropped: it deviates.* on ") +
                                                        GetParam().reason));
  EXPECT_THAT(compiled.warnings, testing::Not(HasSubstr("warning")));
  for (const float value : {1e5F, 1e25F, 1e-25F})
    EXPECT_TRUE(
        agrees(graph, compiled.program, {{"x", Buffer(std::vector<float>(512, value), {2, 256})}}));
}

INSTANTIATE_TEST_SUITE_P(
    AFirstPlanThatIs, WrongOnHardData,
    testing::Values(
        Fault{"Offset",
              replace_kernel("work(); if (x[0] > 9e4 && x[0] < 2e5) y[0] = y[0] * 1.01f;"),
              "values near 1e5"},
        Fault{"Large", replace_kernel("work(); y[0] = y[0] * 1e15f; y[0] = y[0] / 1e15f;"),
              "values near 1e25"},
        Fault{"Small", replace_kernel("work(); y[0] = y[0] / 1e25f; y[0] = y[0] * 1e25f;"),
              "values near 1e-25"},
        Fault{"Constant", replace_kernel("work(); if (x[0] == x[1]) y[0] = 0;"), "constant rows"}),
    [](const auto& info) { return info.param.name; });

TEST(Search, AllowsForTheErrorOfRoundedActivations) {
  const EmptyCache cache;
  Graph graph;
  const Tensor x = graph.input("x", {1, 512});
  const auto project = [&](int seed) {
    std::vector<int8_t> codes(256 * 512);
    for (size_t i = 0; i < codes.size(); i++) codes[i] = static_cast<int8_t>(hash_of(seed, i));
    const Tensor weights = to(graph.constant(Buffer(codes, {256, 16, 32})), DType::F32);
    return linear(x, reshape(weights * graph.constant(waves({256, 16, 1}, seed)), {256, 512}));
  };
  // The sine turns a small relative error of the product into a large one.
  graph.output("y", sin(project(1) / 50));
  CompileOptions options = search_for(3);
  options.activation_bits = 8;
  const Compiled compiled(graph, options);
  EXPECT_EQ(compiled.warnings, "");
  EXPECT_EQ(compiled.program.report().search.dropped, 0);
}

TEST(Search, ReportsAndStopsPromptlyWhileACompilerHangsAndLeavesNoProcess) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, "sleep 20");
  const Descendants descendants;
  const Squares squares;
  int reports = 0;
  std::optional<Stopwatch> hanging;
  Stopwatch since_report;
  const auto a_while = [&](const SearchProgress&) {
    compiler.arm();
    if (!hanging && exists(cache.folder / "fired")) hanging.emplace();
    reports += hanging.has_value();
    since_report = {};
    return hanging && hanging->seconds() > 2;
  };
  const Program program = compile(squares.graph, search_until(a_while));
  EXPECT_LT(since_report.seconds(), 1);
  EXPECT_GE(reports, 10);
  EXPECT_TRUE(descendants.all_end_within_a_second());
  EXPECT_TRUE(agrees(squares.graph, program, squares.inputs));
}

TEST(Search, KeepsToItsBudgetAndReportsFiveTimesASecond) {
  const EmptyCache cache;
  Graph graph;
  graph.output("y", matmul(graph.input("a", {256, 512}), graph.input("b", {512, 256})));
  int reports = 0;
  CompileOptions options = search_until([&](const SearchProgress&) { return ++reports < 0; });
  options.search = std::chrono::seconds(2);
  options.steering = {};
  const SearchProgress search = compile(graph, options).report().search;
  EXPECT_GT(search.measured, 0);
  EXPECT_LT(search.elapsed_seconds, 2.5);
  EXPECT_GE(reports, 5 * search.elapsed_seconds);
}

/// Searches until every kernel has been measured, and expects no candidate to be dropped.
Program search_every_kernel(const Graph& graph, const Buffers& examples, const Device& device) {
  const EmptyCache cache;
  const size_t kernels = compile(graph, {.device = device}).report().kernels.size();
  CompileOptions options = search_until(
      [&](const SearchProgress& now) {
        return now.dropped > 0 || (cache::list().size() == kernels && now.measured > kernels + 2.0);
      },
      device);
  options.examples = examples;
  const Compiled compiled(graph, options);
  EXPECT_EQ(compiled.warnings, "");
  EXPECT_EQ(compiled.program.report().search.dropped, 0);
  for (const KernelReport& kernel : compiled.program.report().kernels) {
    EXPECT_GT(kernel.measured_seconds.value_or(0), 0) << kernel.terms;
    EXPECT_LT(kernel.deviation.value_or(1), 1e-4) << kernel.terms;
  }
  return compiled.program;
}

TEST(Search, ChecksScattersAndScans) {
  Graph graph;
  const Tensor x = graph.input("x", {6, 64});
  const Tensor rows = graph.input("rows", {6}, DType::I32);
  const Tensor base = graph.input("base", {5, 64});
  graph.output("set", index_copy(base, 0, rows, x));
  graph.output("added", scatter_add(base, 0, expand(unsqueeze(rows, 1), {6, 64}), x));
  graph.output("sums", cumsum(x, 1));
  const Buffers inputs = {{"x", waves({6, 64})},
                          {"rows", Buffer(std::vector{4, 0, 4, 2, 0, 4}, {6})},
                          {"base", waves({5, 64}, 1)}};
  for (const Device& device : searchable_devices())
    EXPECT_TRUE(agrees(graph, search_every_kernel(graph, inputs, device), inputs));
}

TEST(Search, NeedsNoExamplesForSymbolicSizes) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("rows"), 96});
  graph.output("y", sum(log(x), 1));
  const Buffers inputs = {{"x", Buffer(std::vector<float>(3 * 96, 2), {3, 96})}};
  for (const Device& device : searchable_devices())
    EXPECT_TRUE(agrees(graph, search_every_kernel(graph, {}, device), inputs));
}

TEST(Search, AnEmptyExampleIsNoFaultOfAKernel) {
  const EmptyCache cache;
  Graph graph;
  graph.output("y", graph.input("x", {graph.symbol("n", 0)}) + 1);
  CompileOptions options = search_for(1);
  options.examples = {{"x", waves({0})}};
  const Compiled compiled(graph, options);
  EXPECT_EQ(compiled.warnings, "");
  EXPECT_TRUE(agrees(graph, compiled.program, {{"x", waves({9})}}));
}

TEST(Search, LeavesTheStateAsItWasHoweverItEnds) {
  for (const Device& device : searchable_devices()) {
    const EmptyCache cache;
    const Buffer rows = waves({512, 64}).to(device);
    const Buffer position = Buffer(std::vector{510}, {1}).to(device);
    Graph graph;
    const Tensor table = graph.state("table", rows);
    const Tensor at = graph.state("at", position);
    graph.update(table, index_copy(table, 0, at, graph.input("x", {1, 64})));
    graph.update(at, at + 1);
    const auto expect_untouched = [&] {
      EXPECT_TRUE(matches(rows.to_host(), waves({512, 64})));
      EXPECT_EQ(position.values<int>(), std::vector{510});
    };

    EXPECT_GT(compile(graph, {std::chrono::seconds(2), device}).report().search.measured, 0);
    expect_untouched();
    const auto give_up = [](const SearchProgress&) -> bool { throw std::range_error("no more"); };
    const EmptyCache unsearched;
    EXPECT_THROW(compile(graph, search_until(give_up, device)), std::range_error);
    expect_untouched();
  }
}

TEST(Search, WinnersServeALaterCompileWhichBuildsNothing) {
  const EmptyCache cache;
  const TamperingCompiler compiler(cache, "exit 1");
  const Squares squares;
  const KernelReport won = compile(squares.graph, search_for(5)).report().kernels.at(0);
  ASSERT_EQ(cache::list().size(), 1u);
  EXPECT_EQ(cache::list()[0].schedule, won.schedule);

  compiler.arm();
  const Program later = compile(squares.graph, {.device = "cpu"});
  EXPECT_EQ(later.report().kernels.at(0).schedule, won.schedule);
  EXPECT_NEAR(later.report().kernels[0].measured_seconds.value(), won.measured_seconds.value(),
              1e-12);
  EXPECT_TRUE(agrees(squares.graph, later, squares.inputs));
}

TEST(Search, ALaterOneRepeatsNoTrialButTheWinners) {
  const EmptyCache cache;
  Graph graph;
  graph.output("y", graph.input("x", {32}) + 1);  // It has few schedules, which would soon recur.
  const int first = compile(graph, search_for(4)).report().search.measured;
  ASSERT_GT(first, 1);
  EXPECT_EQ(cache::list().at(0).tried, first);
  const int second = compile(graph, search_for(4)).report().search.measured;
  EXPECT_EQ(cache::list().at(0).tried, first + second - 1);
}

TEST(Search, WithoutAWorkerThatWorksItWarnsAndTheFirstPlanRuns) {
  const EmptyCache cache;
  const Squares squares;
  const std::pair<std::string, std::string> cases[] = {{cache.folder / "absent", "SNELL_WORKER"},
                                                       {cache.script("exit 1"), "not searched"}};
  for (const auto& [path, warning] : cases) {
    const ScopedVariable worker("SNELL_WORKER", path);
    const Compiled compiled(squares.graph, search_for(1));
    EXPECT_THAT(compiled.warnings, HasSubstr(warning));
    EXPECT_EQ(compiled.program.report().search.measured, 0);
    EXPECT_TRUE(agrees(squares.graph, compiled.program, squares.inputs));
  }
}

}  // namespace
}  // namespace snell
