#include <sstream>

#include "expect_error.hpp"
#include "graph/node.hpp"
#include "random_graph.hpp"
#include "snell/snell.hpp"
#include "surroundings.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

/// Never write this file again: it stands for those that users have kept. It has every primitive:
///   picked = index_select(cat({x, [10, 20]}, 0), 0, ids)
///   y = cumsum(picked, 0) + arange(3) + sum(detach(x)) / n + seen[0]
///   pairs = repeat_interleave(x, 2, 0)[:max(min(n, 5), 2)] + n % 3
///   seen[0] += 1
const fs::path version_1 = SNELL_TEST_DATA "/version-1.snell";

class GraphFile : public testing::Test {
 protected:
  static std::string read(const fs::path& file) {
    return (std::stringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str();
  }
  void expect_refusal(const std::string& bytes, const std::string& cause) const {
    fs::remove(path);  // Some file systems flush a file that is truncated, which is slow.
    std::ofstream(path, std::ios::binary) << bytes;
    expect_error([&] { Graph::load(path); }, {path.string(), cause});
  }
  /// A file that is sound as far as its checksum can tell.
  static std::string with_header(const std::string& text) {
    return fmt::format("snell graph 1 {} {}\n{}", text.size(), hex(hash_text(text)), text);
  }

  const EmptyCache scratch;
  const fs::path path = scratch.folder / "a graph é.snell";
};

TEST_F(GraphFile, OfVersion1StillCompilesAndRuns) {
  const Device device;
  const Program program = compile(Graph::load(version_1, device), {.device = device});
  const Buffers inputs = {{"x", Buffer(std::vector<float>{1, 2, 6}, {3})},
                          {"the ids", Buffer(std::vector<int64_t>{4, 0, 2}, {3})}};
  EXPECT_THAT(program.run(inputs).at("y").values<float>(), ElementsAre(28, 30, 37));
  EXPECT_THAT(program.run(inputs).at("y").values<float>(), ElementsAre(29, 31, 38));
  EXPECT_THAT(program.run(inputs).at("pairs").values<float>(), ElementsAre(1, 1, 2));
}

TEST_F(GraphFile, GivesBackWhatARandomGraphComputes) {
  for (uint64_t seed = 0; seed < 30; seed++) {
    SCOPED_TRACE(seed);
    const RandomGraph random = random_graph(seed);
    random.reset_state(0);
    random.graph.save(path);
    const Graph loaded = Graph::load(path);
    // The second run sees the state that the first one left.
    for (uint64_t draw = 0; draw < 2; draw++) {
      const Buffers actual = interpret(loaded, random.inputs(draw));
      for (const auto& [name, expected] : interpret(random.graph, random.inputs(draw)))
        EXPECT_TRUE(matches(actual.at(name), expected));
    }
  }
}

TEST_F(GraphFile, KeepsUnusedInputsAndDropsUnusedWeights) {
  Graph graph;
  graph.constant(Buffer(DType::F32, {1000}));
  graph.input("spare\nname", {2});
  graph.output("y", -graph.input("x", {}));
  graph.save(path);
  EXPECT_LT(fs::file_size(path), 1000);
  const Buffer x(std::vector<float>{1}, {});
  expect_error([&] { interpret(Graph::load(path), {{"x", x}}); }, {"'spare\nname' is missing"});
}

TEST_F(GraphFile, IsRefusedWhereverItIsCutOrChanged) {
  const std::string whole = read(version_1);
  for (size_t at = 0; at < whole.size(); at++) {
    SCOPED_TRACE(at);
    expect_refusal(whole.substr(0, at), at < 12 ? "not a graph file" : "cut short");
    std::string changed = whole;
    changed[at] ^= 1;
    expect_refusal(changed, at > whole.find('\n') ? "does not match its checksum" : "");
  }
  expect_refusal(whole + "more", "4 bytes follow its end");
}

TEST_F(GraphFile, FromANewerSnellIsRefusedWithTheReason) {
  expect_refusal("snell graph 3 anything\n", "version 3, and this Snell reads up to 2");
  expect_refusal(with_header("node f32 0 0 input 1 x\nnode f32 0 1 0 map zeta\n"),
                 "the function 'zeta'");
}

TEST_F(GraphFile, ThatDescribesNoValidGraphIsRefused) {
  expect_refusal(with_header("output 1 y 0\n"), "0 is out of range");
  expect_refusal(with_header("node f32 0 0 input 1 x\nnode i8 0 1 0 map sin\n"), "cannot make i8");
  expect_refusal(with_header("node f32 1 1000000000000 0 0 constant 0\n"), "cut short");
}

TEST_F(GraphFile, ThatBreaksARuleOfTheBuilderIsRefused) {
  const std::string x = "node f32 1 2 0 0 input 1 x\n";
  expect_refusal(with_header(x + "node i8 0 0 input 1 x\n"), "the input 'x' twice");
  expect_refusal(with_header(x + "node f32 1 2 0 1 0 scan select 0\n"), "scan select 0 cannot");
  expect_refusal(with_header("node i64 0 0 iota -9223372036854775808 0\n"), "out of range");
}

TEST_F(GraphFile, WhoseIndexLeavesItsOperandIsRefused) {
  const auto expect_outside = [&](const std::string& nodes) {
    SCOPED_TRACE(nodes);
    const auto last = std::ranges::count(nodes, '\n');
    expect_refusal(
        with_header(fmt::format("node f32 2 4 0 4 0 0 input 1 x\n{}output 1 y {}\n", nodes, last)),
        "may lie outside");
  };
  // x[i, 0] for five i; x[i - 1, 0]; x[(3 i) % 5, 0]; x[4, 0]
  expect_outside("node f32 1 5 0 1 0 view 2 0 1 1 1 axis 0 0 0 0 0\n");
  expect_outside("node f32 1 4 0 1 0 view 2 -1 1 1 1 axis 0 0 0 0 0\n");
  expect_outside("node f32 1 4 0 1 0 view 2 0 1 1 1 mod 0 1 3 1 axis 0 5 0 0 0 0 0\n");
  expect_outside("node f32 0 1 0 view 2 4 0 0 0 0 0\n");
  // Indices that are wider than x along the other axis.
  const std::string wide = "node i32 2 4 0 5 0 0 literal 0\n";
  expect_outside(wide + "node f32 2 4 0 5 0 2 0 1 gather 0\n");
  expect_outside(wide +
                 "node f32 2 4 0 5 0 0 literal 0\nnode f32 2 4 0 4 0 3 0 1 2 scatter set 0\n");
  // min(2^62 i, 3) would wrap, and be negative.
  expect_refusal(
      with_header("node f32 1 4 0 0 input 1 x\nnode f32 1 4 0 1 0 view 1 0 1 1 1 min 0 1 "
                  "4611686018427387904 1 axis 0 3 0 0 0\noutput 1 y 1\n"),
      "does not fit in 64 bits");
}

TEST_F(GraphFile, RunsOnlyWithSizesThatKeepItsIndicesInside) {
  // y[i] = table[i], for as many i as x has.
  std::ofstream(path) << with_header(
      "symbol 1 n 1 100 2\nnode f32 1 0 1 1 1 symbol 0 0 input 1 x\nnode f32 1 4 0 0 input 5 "
      "table\n"
      "node f32 1 0 1 1 1 symbol 0 1 1 view 1 0 1 1 1 axis 0 0 0\noutput 1 y 2\n");
  const Graph graph = Graph::load(path);
  compile(graph, {.device = "cpu"}).save(path);
  const Program program = Program::load(path);
  const auto inputs = [](int64_t n) {
    return Buffers{{"x", Buffer(DType::F32, {n})},
                   {"table", Buffer(std::vector<float>{1, 2, 3, 4}, {4})}};
  };
  EXPECT_THAT(program.run(inputs(4)).at("y").values<float>(), ElementsAre(1, 2, 3, 4));
  expect_error([&] { program.run(inputs(5)); }, {"i0 over [5] may lie outside an axis of 4"});
  expect_error([&] { program.issue({.symbols = {5}}); }, {"may lie outside"});
  expect_error([&] { interpret(graph, inputs(5)); }, {"may lie outside"});
}

TEST(GraphIndex, OfEveryOpIsProvedToLieInside) {
  for (uint64_t seed = 0; seed < 300; seed++) {
    const RandomGraph random = random_graph(seed);
    for (const Access& access : accesses_of(GraphAccess::data(random.graph))) {
      for (uint64_t draw = 0; draw < 4; draw++)
        EXPECT_NO_THROW(access.check(random.symbols(draw))) << seed;
    }
  }
  // Their intervals are too coarse until the boxes have been cut.
  Graph graph;
  const Tensor x = graph.input("x", {3, graph.symbol("n", 9, 1 << 24)});
  graph.output("sorted", sort(x, -1).values);
  graph.output("reflected", pad(x, {8, 8}, PadMode::Reflect));
  for (const Access& access : accesses_of(GraphAccess::data(graph))) {
    for (const int64_t n : {9, 1000, 999'983, 1 << 24}) EXPECT_NO_THROW(access.check({&n, 1}));
  }
}

TEST_F(GraphFile, CannotAskForExponentialWork) {
  std::string symbols;
  std::string sum = "0 100";
  for (int id = 0; id < 100; id++) {
    symbols += fmt::format("symbol 3 {} 1 4 0\n", 100 + id);
    sum += fmt::format(" 1 1 symbol {}", id);
  }
  expect_refusal(with_header(fmt::format("{0}node i64 0 0 iota 0 1 1 2 div {1} 1 0 div {1} 1 0\n",
                                         symbols, sum)),
                 "10000 terms in a product; the limit is 256");

  // min(i^6, 7) is bounded by the sixth power of the axis's extent.
  std::ofstream(path) << with_header(
      fmt::format("{0}node i64 1 {1} 0 iota 0 1 1 1 min 0 1 1 6 {2}{2}{2}{2}{2}{2}7 0\n", symbols,
                  sum, "axis 0 "));
  EXPECT_THAT(Graph::load(path).str(), testing::HasSubstr("min(i0*i0*i0*i0*i0*i0, 7)"));
}

TEST(GraphIndex, CanBeDividedByWhatIsPositiveOnlyThroughAnAxisExtent) {
  const Expr n = make_symbol(0, "n", 1, 2, 1);
  const Expr i = make_axis(0, n);
  const Expr quotient = 100 / (n - i);
  EXPECT_EQ(quotient.max(), 100);
}

TEST_F(GraphFile, ThatCannotBeOpenedIsNamedWithTheCause) {
  expect_error([&] { Graph::load(path); }, {path.string(), "No such file"});
  expect_error([&] { Graph::load(scratch.folder); }, {"Is a directory"});
}

TEST_F(GraphFile, ThatCannotBeWrittenLeavesNothingBehind) {
  fs::create_directory(path);
  expect_error([&] { Graph().save(path); }, {"cannot write " + path.string(), "Is a directory"});
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.folder), {}), 1);
}

}  // namespace
}  // namespace snell
