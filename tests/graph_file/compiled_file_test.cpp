// The compiled file, from C++ and from C.
#include <cstring>
#include <sstream>

#include "backends/cpu/instruction_set.hpp"
#include "expect_error.hpp"
#include "random_graph.hpp"
#include "snell/runtime.h"
#include "snell/snell.hpp"
#include "surroundings.hpp"

namespace snell {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Compiled : public testing::Test {
 protected:
  /// Never write this file again. It is version-1.snell, compiled for sse2.
  static constexpr const char* sample = SNELL_TEST_DATA "/version-1.compiled";

  /// y = 2 x + 1, by a constant that is made when the program is loaded.
  static Graph affine() {
    Graph graph;
    const Tensor x = graph.input("x", {graph.symbol("rows", 1, 8), 2});
    const Tensor ones = graph.constant(Buffer(std::vector<float>(2 * 64, 1), {64, 2}));
    graph.output("y", x * (sum(ones, 0) / 32) + 1);
    return graph;
  }
  static std::vector<float> run_affine(const Program& program) {
    return program.run({{"x", Buffer(std::vector<float>{1, 2}, {1, 2})}}).at("y").values<float>();
  }
  static std::string content_of(const std::filesystem::path& file) {
    return (std::stringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str();
  }
  /// With no cached kernels either.
  auto without_compiler(const auto& action) const {
    const EmptyCache empty;
    const ScopedVariable none("SNELL_CXX", "no-such-compiler");
    return action();
  }

  const Device cpu{"cpu"};
  const EmptyCache scratch;
  const std::filesystem::path path = scratch.folder / "a program é.bin";
};

TEST_F(Compiled, OfVersion1StillRuns) {
  const auto load = [] { return Program::load(sample); };
  const bool is_native = host_instruction_set().architecture == "x86_64";
  const Program program = is_native ? without_compiler(load) : load();
  const Buffers inputs = {{"x", Buffer(std::vector<float>{1, 2, 6}, {3})},
                          {"the ids", Buffer(std::vector<int64_t>{4, 0, 2}, {3})}};
  EXPECT_THAT(program.run(inputs).at("y").values<float>(), ElementsAre(28, 30, 37));
  EXPECT_THAT(program.run(inputs).at("y").values<float>(), ElementsAre(29, 31, 38));
  EXPECT_EQ(CompiledFile::inspect(sample).instruction_set, "sse2");
}

TEST_F(Compiled, GivesTheSameBitsAndReportWithNoCompiler) {
  for (uint64_t seed = 0; seed < 3; seed++) {
    SCOPED_TRACE(seed);
    const RandomGraph random = random_graph(seed);
    random.reset_state(0);
    const Program original = compile(random.graph, {.device = cpu});
    original.save(path);
    // What was loaded can be saved again.
    without_compiler([&] { Program::load(path).save(path); });
    const Program loaded = without_compiler([&] { return Program::load(path); });
    EXPECT_EQ(loaded.report().str(true), original.report().str(true));
    for (uint64_t draw = 0; draw < 4; draw++) {
      const Buffers actual = loaded.run(random.inputs(draw));
      for (const auto& [name, expected] : original.run(random.inputs(draw))) {
        ASSERT_EQ(actual.at(name).shape(), expected.shape());
        EXPECT_EQ(std::memcmp(actual.at(name).data(), expected.data(), expected.bytes()), 0);
      }
    }
  }
}

TEST_F(Compiled, ProgramsShareWeightsAndStateAndZerosTakeNoRoom) {
  constexpr int64_t count = 1 << 18;
  const Buffer weights(std::vector<float>(count, 1), {count}), total(DType::F32, {count});
  Graph adds, reads;
  const Tensor state = adds.state("total", total);
  adds.update(state, state + adds.constant(weights));
  reads.output("y", narrow(reads.state("total", total) + reads.constant(weights), 0, 0, 1));
  CompiledFile::save(
      path, {{"adds", compile(adds, {.device = cpu})}, {"reads", compile(reads, {.device = cpu})}});
  EXPECT_LT(std::filesystem::file_size(path), 1.1 * static_cast<double>(weights.bytes()));

  const Programs programs = CompiledFile::load(path);
  EXPECT_EQ(programs.at("adds").ports().updates.at(0).name, "total");
  programs.at("adds").run();
  programs.at("adds").run();
  EXPECT_THAT(programs.at("reads").run().at("y").values<float>(), ElementsAre(3));
  expect_error([&] { Program::load(path); }, {"several programs (adds, reads)"});
}

TEST_F(Compiled, ForAnotherMachineIsCompiledAgainOrRefused) {
  const auto sets = instruction_sets();
  const auto lacking = std::ranges::find_if(sets, [](const InstructionSet& set) {
    return set.architecture == host_instruction_set().architecture && !set.runs_here();
  });
  std::vector<std::string> devices;
  if (lacking != sets.end()) devices.push_back("cpu:" + std::string(lacking->name));
  try {
    devices.push_back(Device("cuda:sm_90").name());
  } catch (const Error& error) {
    if (devices.empty()) GTEST_SKIP() << "this CPU lacks nothing, and " << error.what();
  }
  for (const std::string& name : devices) {
    const std::string set = name.substr(name.find(':') + 1);
    const Program foreign = compile(affine(), {.device = Device(name)});
    expect_error([&] { run_affine(foreign); }, {"cannot run", set});
    foreign.save(path);
    EXPECT_EQ(CompiledFile::inspect(path).instruction_set, set);
    without_compiler([&] {
      expect_error([&] { Program::load(path, "cpu"); }, {path.string(), set, "no-such-compiler"});
    });
    EXPECT_THAT(run_affine(Program::load(path, "cpu")), ElementsAre(3, 5));
  }
}

TEST_F(Compiled, IsRefusedWhereverItIsCutOrChanged) {
  const std::string whole = content_of(sample);
  const auto expect_refusal = [&](const std::string& bytes, const std::string& cause) {
    std::filesystem::remove(path);
    std::ofstream(path, std::ios::binary) << bytes;
    expect_error([&] { Program::load(path); }, {path.string(), cause});
  };
  for (size_t at = whole.size() - 1; at > 64; at -= std::min<size_t>(at, 997)) {
    expect_refusal(whole.substr(0, at), "cut short");
    std::string changed = whole;
    changed[at] ^= 1;
    expect_refusal(changed, "does not match its checksum");
  }
  expect_refusal(whole + "more", "4 bytes follow its end");
  expect_refusal("snell compiled 6 anything\n", "version 6, and this Snell reads up to 5");
  expect_refusal(content_of(SNELL_TEST_DATA "/version-1.snell"), "not a compiled file");
}

TEST_F(Compiled, RunsFromCOnTheCallersMemory) {
  const std::shared_ptr<snell_file> file(snell_open(sample, "cpu", 1), snell_close);
  ASSERT_TRUE(file) << snell_error();
  const snell_program* program = snell_find(file.get(), nullptr);
  size_t count = 0;
  const snell_tensor* declared = snell_inputs(program, &count);
  ASSERT_EQ(count, 2);
  EXPECT_STREQ(declared[1].name, "the ids");
  snell_tensor inputs[] = {declared[0], declared[1]}, outputs[2] = {};
  size_t bytes = 0;
  EXPECT_FALSE(snell_prepare(program, inputs, outputs, &bytes));
  EXPECT_THAT(snell_error(), HasSubstr("'x' is [-1]"));

  inputs[0].shape[0] = inputs[1].shape[0] = 3;
  ASSERT_TRUE(snell_prepare(program, inputs, outputs, &bytes)) << snell_error();
  EXPECT_STREQ(outputs[1].name, "y");
  EXPECT_EQ(snell_bytes(&outputs[1]), 12);
  EXPECT_FALSE(snell_run(program, inputs, outputs));
  EXPECT_THAT(snell_error(), HasSubstr("has no data"));

  float x[] = {1, 2, 6}, pairs[3], y[3];
  int64_t ids[] = {4, 0, 2};
  inputs[0].data = x;
  inputs[1].data = ids;
  outputs[0].data = pairs;
  outputs[1].data = y;
  ASSERT_TRUE(snell_run(program, inputs, outputs)) << snell_error();
  EXPECT_THAT(y, ElementsAre(28, 30, 37));
  std::vector<char> memory(bytes);
  char in_range = 1;
  ASSERT_TRUE(snell_issue(program, inputs, outputs, memory.data(), &in_range, nullptr));
  EXPECT_THAT(y, ElementsAre(29, 31, 38));
  EXPECT_EQ(in_range, 1);

  ids[0] = 99;
  EXPECT_TRUE(snell_issue(program, inputs, outputs, memory.data(), &in_range, nullptr));
  EXPECT_EQ(in_range, 0);
  EXPECT_FALSE(snell_run(program, inputs, outputs));
  outputs[1].shape[0] = 2;
  EXPECT_FALSE(snell_issue(program, inputs, outputs, memory.data(), nullptr, nullptr));
  EXPECT_THAT(snell_error(), HasSubstr("'y' must be f32[3]"));
  EXPECT_EQ(snell_find(file.get(), "other"), nullptr);
  EXPECT_EQ(snell_open(path.c_str(), nullptr, 0), nullptr);
  EXPECT_THAT(snell_error(), HasSubstr("No such file"));
}

}  // namespace
}  // namespace snell
