// The examples of docs/extending.md, and the ways to overrule the compiler that it describes.
#include <cstring>

#include "backends/cpu/cpu.hpp"
#include "backends/prelude/preludes.hpp"
#include "host_cuda.hpp"
#include "matrix_graphs.hpp"
#include "random_schedules.hpp"
#include "realistic_graphs.hpp"
#include "rule_fuzzer.hpp"
#include "runtime/system.hpp"
#include "runtime_support.hpp"

namespace snell::extending {
namespace {

using namespace runtime_support;

Tensor entropy(const Tensor& logits, int axis) {
  const Tensor log_p = log_softmax(logits, axis);
  return -sum(exp(log_p) * log_p, axis);
}

TEST(Extending, AnOpIsAFunctionOfOtherOps) {
  Graph graph;
  graph.output("y", entropy(graph.input("x", {3, 500}), 1));
  const Program program = compile(graph, {.device = "cpu"});
  EXPECT_THAT(program.run({{"x", Buffer(DType::F32, {3, 500})}}).at("y").values<float>(),
              testing::Each(testing::FloatNear(std::log(500), 1e-4)));
  EXPECT_TRUE(agrees(graph, program, {{"x", waves({3, 500})}}));
  EXPECT_EQ(program.report().kernels.size(), 1);
}

/// Σ (f + c) → Σ f + n·c, for integers, where c is free of the axis and n is its extent.
std::vector<Term> hoist_addend(const Term& member, const MembersOf&) {
  const auto sum = as_plain(member, fresh_id(member));
  if (!sum || sum->op != Op::Add || !is_integer(member->type) || !is_map(sum->body, Op::Add))
    return {};
  Term f = sum->body->operands[0], c = sum->body->operands[1];
  if (depends_on(c, sum->axis)) std::swap(f, c);
  if (depends_on(c, sum->axis)) return {};
  const Term n = cast(member->type, index_term(extent_of(sum->axis)));
  return {map(Op::Add, {fold(Op::Add, sum->axis, f), map(Op::Mul, {n, c})})};
}

TEST(Extending, ARuleIsAFunctionOfATerm) {
  int fired = 0;
  EXPECT_TRUE(keeps_values({"hoist-addend", hoist_addend}, &fired));
  EXPECT_GT(fired, 10);
}

std::string define_made_up(const Instruction&, const std::string& function,
                           const Instruction::Call& call) {
  return fmt::format(R"(
FUNCTION void {0}(f32* sums, bool accumulates, Tile right, Tile left) {{
  const auto at = [](Tile x, u32 own, u32 k) {{
    return from_f16(*at_shared_address<f16>(x.slot + (x.own + own) * x.pitch + 2 * (x.depth + k)));
  }};
  for (int i = 0; i < {1} * {2} / 32; i++) {{
    const u32 row = i / ({2} / 8) * 4 + own_lane() / 8;
    const u32 column = i % ({2} / 8) / 2 * 16 + own_lane() % 8 * 2 + i % 2;
    if (!accumulates) sums[i] = 0;
    for (int k = 0; k < 8; k++) sums[i] += at(left, row, k) * at(right, column, k);
  }}
}})",
                     function, call.rows, call.columns);
}

Instruction made_up_row() {
  return {.name = "made_up",
          .operand = DType::F16,
          .sum = DType::F32,
          .depth = 8,
          .rows = {.lanes = 4},
          .columns = {.lanes = 8, .vector = 2},
          .rate = 500,
          .define = define_made_up};
}

TEST(Extending, AMatrixInstructionIsARow) {
  Target target = host_cuda().backend()->target();
  target.instructions = {made_up_row()};
  for (const char* name : {"product_tt", "unaligned"}) {
    const RandomGraph random = matrix_graph(name, DType::F16, host_cuda());
    RandomSchedules schedules(random.graph, target, 1, "matrix");
    ASSERT_THAT(join(schedules.sources(), ""), testing::HasSubstr("made_up_"));
    EXPECT_TRUE(agrees(random, schedules.runner(host_cuda(), true), 3)) << schedules.str();
  }
}

Target describe_one_lane() {
  return {.kind = "one lane",
          .prelude = std::string("#define FUNCTION inline\n") + prelude::scalar + R"(
#define ROLLED
template <class T> T* pointer(u64 address) { return (T*)address; }
f32 multiply_add(f32 a, f32 b, f32 c) { return a * b + c; }
f32 op_exp2(f32 x) { return __builtin_exp2f(x); }
f32 op_log2(f32 x) { return __builtin_log2f(x); }
#define ENTRY(threads, shared_bytes) \
  extern "C" void entry(i64 job, const Arguments* all) { run_job(job, 0, nullptr, *all); }
)",
          .cycle_seconds = 1 / 3e9,
          .cache_rate = 16,
          .cache_bytes = 1e6,
          .bandwidth = 10e9};
}

struct Entry : Function {
  std::shared_ptr<void> code;
};

struct Calls : Batch {
  std::vector<Call> calls;
  double run(bool) override {
    const Stopwatch watch;
    for (const Call& call : calls) {
      const auto entry = reinterpret_cast<void (*)(int64_t, const uint64_t*)>(
          static_cast<const Entry&>(*call.function).code.get());
      for (int64_t job = 0; job < call.grid.jobs; job++) entry(job, call.arguments.data());
    }
    return watch.seconds();
  }
};

class OneLane : public Backend {
  std::string name() const override { return "one-lane"; }
  std::string description() const override { return target_.kind; }
  const Target& target() const override { return target_; }
  double bandwidth() override { return target_.bandwidth; }

  bool shares_host_memory() const override { return true; }
  size_t free_bytes() override { return host_free_bytes(); }
  std::shared_ptr<void> allocate(size_t bytes) override { return allocate_host(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memmove(to, from, bytes); }

  std::string compiler() const override { return "c++ -O1"; }
  std::string compile(const std::string& source) const override {
    return compile_for_host(target_.prelude + source, {"-O1"}, find_host_compiler());
  }
  std::shared_ptr<const Function> load(const std::string& binary) override {
    auto entry = std::make_shared<Entry>();
    entry->code = load_code(binary, "entry");
    return entry;
  }
  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    auto batch = std::make_unique<Calls>();
    batch->calls = std::move(calls);
    return batch;
  }

  Target target_ = describe_one_lane();
};

TEST(Extending, ABackendIsATargetAndADriver) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("rows", 1, 100), 40});
  graph.output("y", entropy(matmul(x, graph.constant(waves({40, 30}))), 1));
  const Program program = compile(graph, {.device = Device(std::make_shared<OneLane>())});
  EXPECT_TRUE(agrees(graph, program, {{"x", waves({7, 40})}}));
}

TEST(Extending, ThePageShowsTheCodeThatIsTested) {
  const auto text_of = [](const char* path) {
    std::string text = read_file(std::string(SNELL_TEST_DATA) + path).value();
    std::erase(text, ' ');
    return text;
  };
  const std::string page = text_of("/../../../docs/extending.md");
  const std::string tested = text_of("/../extending_test.cpp");
  const std::string fence = "```cpp\n";
  int blocks = 0;
  for (size_t at = 0; (at = page.find(fence, at)) != std::string::npos; blocks++) {
    at += fence.size();
    const std::string block = page.substr(at, page.find("```", at) - at);
    EXPECT_NE(tested.find(block), std::string::npos) << block;
  }
  EXPECT_GE(blocks, 3);
}

/// The rules behind any form of any of the graph's kernels, once they are fused for this target.
std::set<std::string_view> rules_within_reach(const Graph& graph, const Target& target) {
  Space space(target);
  std::set<std::string_view> rules;
  for (const Step& step : make_plan(graph, [&](const Kernel& x) { return space.cost(x); }).steps) {
    for (const auto& kernel : step.kernels) {
      for (Form& form : derive_forms(*kernel, target)) rules.merge(form.rules);
    }
  }
  return rules;
}

TEST(Steering, EveryRuleThatIsUsedCanBeSwitchedOff) {
  Target target = host_cuda().backend()->target();
  target.dots.digits = 2;
  std::set<std::string_view> seen;
  for (const std::string& name : realistic_graph_names()) {
    const Graph graph = realistic_graph(name, "cpu").graph;
    for (const std::string_view rule : rules_within_reach(graph, target)) {
      if (!seen.insert(rule).second) continue;
      EXPECT_THAT(rule_names(), testing::Contains(rule));
      Target without = target;
      without.rules_off = {std::string(rule)};
      EXPECT_FALSE(rules_within_reach(graph, without).contains(rule)) << rule;
    }
  }
  EXPECT_GE(seen.size(), 6);
}

TEST(Steering, WithNoRulesAtAllAProgramIsStillRight) {
  const RandomGraph random = realistic_graph("causal_attention", "cpu");
  Steering steering;
  for (const std::string_view rule : rule_names()) steering.rules_off.emplace(rule);
  const Program program = compile(random.graph, {.device = "cpu", .steering = steering});
  for (const KernelReport& kernel : program.report().kernels)
    EXPECT_THAT(kernel.rules, testing::IsEmpty());
  EXPECT_TRUE(agrees(random, program, 0));
  steering.rules_off.emplace("fusion");
  EXPECT_THAT([&] { compile(random.graph, {.device = "cpu", .steering = steering}); },
              throws("'fusion' is not one of the rules", "repair-scale"));
}

TEST(Steering, APinOutranksTheSearchAndItsWinners) {
  const EmptyCache cache;
  const Squares squares;
  CompileOptions options = search_for(3);
  const KernelReport free = compile(squares.graph, options).report().kernels.at(0);
  options.steering.pins[free.name] = "f0 i0:s3r5";
  const Program pinned = compile(squares.graph, options);
  EXPECT_EQ(pinned.report().kernels.at(0).schedule, "f0 i0:s3r5");
  EXPECT_EQ(pinned.report().search.measured, 0);
  EXPECT_TRUE(agrees(squares.graph, pinned, squares.inputs));
  EXPECT_EQ(compile(squares.graph, {.device = "cpu"}).report().kernels.at(0).schedule,
            free.schedule);
  options.steering.pins[free.name] = "f0 i0:w2";
  EXPECT_THAT([&] { compile(squares.graph, options); }, throws("not a legal schedule", free.name));
}

}  // namespace
}  // namespace snell::extending
