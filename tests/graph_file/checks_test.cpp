// What a run checks about its data, in the interpreter, in a program and through both files.
#include "expect_error.hpp"
#include "graph/node.hpp"
#include "snell/snell.hpp"
#include "surroundings.hpp"

namespace snell {
namespace {

using testing::ElementsAre;
using Runner = std::function<Buffers(const Buffers&)>;

Buffer integers(const std::vector<int64_t>& values) { return {values, {std::ssize(values)}}; }

/// The samples of versions 2 to 5 hold this graph. Never write them again.
Graph checked_lookup() {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("n", 1, 8)}, DType::I64);
  graph.require(x < 100, "x must be under 100\nin every place");
  graph.output("y", index_select(graph.constant(integers({10, 20, 30})), 0, floor_divide(6, x)));
  return graph;
}

void expect_checked_lookup(const Runner& run) {
  const auto lookup = [&](int64_t x) { return run({{"x", integers({3, x})}}); };
  expect_error([&] { lookup(100); }, {"run: x must be under 100\nin every place"});
  expect_error([&] { lookup(0); }, {"run: floor_divide: integer division by zero"});
  expect_error([&] { lookup(1); }, {"an index out of range"});
  // Of several failures, the first is reported.
  expect_error([&] { run({{"x", integers({1, 0})}}); }, {"division by zero"});
  const Buffers results = lookup(6);
  ASSERT_EQ(results.size(), 1);
  EXPECT_THAT(results.at("y").values<int64_t>(), ElementsAre(30, 20));
}

Runner running(const Program& program) {
  return [=](const Buffers& inputs) { return program.run(inputs); };
}
Runner interpreting(const Graph& graph) {
  return [=](const Buffers& inputs) { return interpret(graph, inputs); };
}

TEST(Checks, FailARunWithTheirMessagesAndAreKeptInFiles) {
  const Program program = compile(checked_lookup());
  expect_checked_lookup(interpreting(checked_lookup()));
  expect_checked_lookup(running(program));
  EXPECT_EQ(program.ports().outputs.size(), 1);

  const EmptyCache scratch;
  checked_lookup().save(scratch.folder / "graph");
  expect_checked_lookup(interpreting(Graph::load(scratch.folder / "graph")));
  program.save(scratch.folder / "program");
  expect_checked_lookup(running(Program::load(scratch.folder / "program")));
}

TEST(Checks, InFilesOfVersion2StillRun) {
  expect_checked_lookup(interpreting(Graph::load(SNELL_TEST_DATA "/version-2.snell")));
  expect_checked_lookup(running(Program::load(SNELL_TEST_DATA "/version-2.compiled")));
}

TEST(Checks, InCompiledFilesOfVersions3And4StillRun) {
  for (const std::string sample :
       {SNELL_TEST_DATA "/version-3.compiled", SNELL_TEST_DATA "/version-4.compiled"}) {
    expect_checked_lookup(running(Program::load(sample)));
    EXPECT_THAT(CompiledFile::inspect(sample).reports.at("graph").summary(),
                testing::HasSubstr("lookup; in table; at model.py:7"));
  }
}

/// It has a chain for sm_90. Where that cannot run, its graph is compiled again.
TEST(Checks, InACompiledFileOfVersion5StillRun) {
  constexpr const char* sample = SNELL_TEST_DATA "/version-5.compiled";
  EXPECT_GT(CompiledFile::inspect(sample).reports.at("graph").chained_launches, 1);
  expect_checked_lookup(running(Program::load(sample)));
}

TEST(Checks, AreNotAddedForADivisorThatCannotBeZero) {
  Graph graph;
  const Dim n = graph.symbol("n");
  const Tensor x = graph.input("x", {n, 2}, DType::I64), y = graph.input("y", {2}, DType::I32);
  graph.output("z", x % 3 + floor_divide(x, n) + fmod(x, clamp(y, 1)) + x % where(y == 0, 1, y) +
                        pow(x, n) + to(x, DType::F32) % y);
  EXPECT_TRUE(GraphAccess::data(graph).checks.empty());
  floor_divide(x, n - 1);
  fmod(x, clamp(y, 0));
  remainder(x, where(y == 1, 1, y));
  pow(x, n - 2);
  EXPECT_EQ(GraphAccess::data(graph).checks.size(), 4);
}

TEST(Checks, PassWhereNothingIsDivided) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("n", 0)}, DType::I64);
  graph.output("y", x % graph.input("divisor", {1}, DType::I64));
  const auto run = [&](const Buffer& given) {
    return interpret(graph, {{"x", given}, {"divisor", integers({0})}});
  };
  EXPECT_THAT(run(Buffer(DType::I64, {0})).at("y").shape(), ElementsAre(0));
  expect_error([&] { run(integers({1})); }, {"remainder: integer division by zero"});
}

TEST(Checks, NeedBools) {
  Graph graph;
  expect_error([&] { graph.require(graph.input("x", {2}), ""); }, {"bools, and is f32[2]"});
}

}  // namespace
}  // namespace snell
