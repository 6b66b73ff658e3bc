// Whole jobs, as mpirun starts them.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <iterator>

#include "snell/error.hpp"
#include "surroundings.hpp"
#include "tiny_model.hpp"

namespace snell {
namespace {

using testing::HasSubstr;

std::string for_shell(const std::string& word) {
  std::string text = "'";
  for (const char c : word) text += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return text + "'";
}

class Job : public testing::Test {
 protected:
  struct Outcome {
    int status;
    std::string out, err;
  };

  /// In the model's folder.
  Outcome shell(const std::string& command) const {
    const int status = std::system(
        ("cd " + for_shell(model.folder) + " && (" + command + ") </dev/null >stdout 2>stderr")
            .c_str());
    const auto contents = [&](const char* name) {
      std::ifstream file(model.folder / name);
      return std::string(std::istreambuf_iterator<char>(file), {});
    };
    return {WEXITSTATUS(status), contents("stdout"), contents("stderr")};
  }

  /// Other tests want the cores too, so a rank that waits gives way.
  static std::string mpirun(int ranks) {
    return "mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 600 --mca "
           "mpi_yield_when_idle 1 "
           "--mca pml ob1 --mca btl vader,self -n " +
           std::to_string(ranks) + " ";
  }

  void expect_tests_pass(const std::string& launcher, const std::string& filter) const {
    const Outcome outcome =
        shell(launcher + ranks_test + " --gtest_color=no --gtest_filter=" + for_shell(filter));
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("[       OK ] Exchange."));
  }

  TinyModel model;
  const std::string snell = for_shell(SNELL_COMMAND), ranks_test = for_shell(SNELL_RANKS_TEST);
};

class MpiJob : public Job {
 protected:
  void SetUp() override {
    if (shell("mpirun --version | grep 'Open MPI'").status != 0)
      GTEST_SKIP() << "Open MPI is not installed";
  }
};

TEST_F(Job, OneRankNeedsNoMpi) {
  expect_tests_pass("SNELL_MPI=absent ", "Ex*:Estimate.*:Search.*:Deferred.*");
}

TEST_F(Job, SeveralRanksSayWhatIsMissing) {
  const Outcome outcome =
      shell("OMPI_COMM_WORLD_SIZE=2 SNELL_MPI=absent " + snell + " run . --prompt x");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("Open MPI cannot be opened"));
}

TEST_F(Job, ExplainPlansForAClusterThatIsNotThere) {
  const std::string explain = snell + " explain . --dtype f32 --cluster cluster.json";
  model.write("cluster.json", R"({"device": "cpu", "devices": 4, "per_host": 2, "memory": 300000,
    "near": {"latency": 1e-6, "bandwidth": 1e10}, "far": {"latency": 2e-5, "bandwidth": 1e9}})");
  fs::remove(model.folder / "model.safetensors");
  const Outcome outcome = shell(explain);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out,
              testing::AllOf(HasSubstr("predicted"), HasSubstr(" parts, across dimension 0")));
  model.write("cluster.json", R"({"device": "cpu", "devices": 4, "memroy": 1})");
  EXPECT_THAT(shell(explain).err, HasSubstr("cluster.json: there is no setting 'memroy'"));
}

TEST_F(MpiJob, TwoRanksAgreeWithOneDevice) {
  expect_tests_pass(mpirun(2), "-*CompiledMesh*:External*");
}

TEST_F(MpiJob, FourRanksAgreeWithOneDevice) {
  expect_tests_pass(mpirun(4), "-*WhenCompiled:External*");
}

TEST_F(MpiJob, RanksInTwoNetworkNamespacesAgreeWithOneDevice) {
  const Outcome outcome = shell(for_shell(SNELL_TWO_NETWORKS) + " " + ranks_test +
                                " '--gtest_filter=*EveryKind*:Exchange.*'");
  if (outcome.status == 77)
    GTEST_SKIP() << "this machine cannot make network namespaces: " << outcome.err;
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, testing::ContainsRegex("bytes over the cable: [0-9]{7}"));
}

TEST_F(MpiJob, ARankThatDiesEndsTheJobAndLeavesAWholeCheckpoint) {
  const std::string training =
      ranks_test + " --gtest_also_run_disabled_tests '--gtest_filter=*LastRankDies'";
  for (const auto& [variable, message] :
       {std::pair("", "process rank 1 "),
        {"SNELL_TEST_EXITS=1 ", "rank 1 of 2 ended with status 3"}}) {
    const fs::path file = model.folder / "checkpoint.safetensors";
    const Outcome outcome = shell(variable + mpirun(2) + training);
    EXPECT_LT(fs::file_time_type::clock::now() - fs::last_write_time(file),
              std::chrono::seconds(10));
    EXPECT_NE(outcome.status, 0);
    EXPECT_THAT(outcome.out + outcome.err, HasSubstr(message));
    const StoredTensor steps = Checkpoint(file).get("steps", {1001});
    EXPECT_THAT(std::span(reinterpret_cast<const float*>(steps.bytes.data()), 1001),
                testing::Each(3));
    fs::remove(file);
  }
}

TEST_F(MpiJob, ARankThatSavesSplitStateAloneIsRefusedAndKeepsTheLastCheckpoint) {
  const Outcome outcome = shell(mpirun(2) + ranks_test +
                                " --gtest_color=no --gtest_also_run_disabled_tests "
                                "'--gtest_filter=*SavesAlone'");
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("[  PASSED  ] 1 test"));
}

TEST_F(MpiJob, EachRankTakesAGpuThatItCanSee) {
  const fs::path mock = SNELL_MOCK_NVIDIA;
  const auto devices_with = [&](const std::string& gpus) {
    return shell("LD_LIBRARY_PATH=" + for_shell(mock.parent_path()) + " SNELL_NVRTC=" +
                 for_shell(mock) + " MOCK_NVIDIA='12040 " + gpus + " 90 12' " + mpirun(2) +
                 ranks_test + " --gtest_also_run_disabled_tests '--gtest_filter=*PrintsEachGpu'")
        .out;
  };
  EXPECT_THAT(devices_with("1"), HasSubstr("GPUs: cuda:0 cuda:0"));
  EXPECT_THAT(devices_with("2"), HasSubstr("GPUs: cuda:0 cuda:1"));
}

/// So little memory takes two stages, whose sends must outlive the dropping of unread results.
TEST_F(MpiJob, AModelThatIsTooLargeForOneRankAnswersOnTwo) {
  const std::string run = snell + " run . --device cpu --threads 1 --max-tokens 12 --json";
  const Outcome alone = shell("echo Hello | " + run + " --no-speculation");
  EXPECT_THAT(alone.out, HasSubstr("output_ids"));
  const Outcome split = shell("echo Hello | " + mpirun(2) + run + " --memory 500000");
  EXPECT_EQ(split.out, alone.out) << split.err;

  model.write("generation_config.json",
              R"({"repetition_penalty": 0.5, "no_repeat_ngram_size": 2})");
  const Outcome penalised = shell("echo Hello | " + run + " --no-speculation");
  EXPECT_NE(penalised.out, alone.out);
  EXPECT_EQ(shell("echo Hello | " + mpirun(2) + run + " --memory 500000").out, penalised.out);
  fs::remove(model.folder / "generation_config.json");

  EXPECT_THAT(shell(run + " --prompt x --memory 500000").err,
              testing::ContainsRegex("over 1 device.* needs [6-9][0-9]{5} bytes"));
  const Outcome refused = shell(mpirun(2) + run + " --prompt x --memory 100000");
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, testing::ContainsRegex("over 2 device.* needs [34][0-9]{5} bytes"));
}

TEST_F(MpiJob, ABatchOnTwoRanksAnswersAsOnOneAndEndsIfOneDies) {
  const char* models = std::getenv("SNELL_TEST_MODELS");
  if (!models || std::string_view(models) != "whole")
    GTEST_SKIP() << "slow: set SNELL_TEST_MODELS=whole";
  const std::string test =
      mpirun(2) + ranks_test + " --gtest_color=no --gtest_also_run_disabled_tests --gtest_filter=";
  for (const char* memory : {"", "SNELL_TEST_MEMORY=1e9 "}) {
    const Outcome outcome = shell(memory + test + "'*ABatchAnswersAsOnOneRank'");
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("[  PASSED  ] 1 test"));
  }
  const Outcome outcome = shell(test + "'*UntilAFollowerDies'");
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.out + outcome.err, HasSubstr("process rank 1 "));
}

TEST_F(MpiJob, APipeIsWaitedForAndATerminalIsNot) {
  // A prompt that is too long is refused with its length, before anything is compiled.
  const std::string run = mpirun(2) + snell + " run . --device cpu --context 1 --raw --prompt ab";
  const Outcome piped = shell(
      "(for i in $(seq 600); do grep -q stdin stderr && break; sleep 0.1; done; printf cd) | "
      "timeout 60 " +
      run);
  EXPECT_THAT(piped.err, HasSubstr("the prompt has 7 tokens"));

  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  ASSERT_TRUE(terminal >= 0 && unlockpt(terminal) == 0);
  const Outcome typed = shell("timeout 60 " + run + " <" + ptsname(terminal));
  close(terminal);
  EXPECT_THAT(typed.err, HasSubstr("the prompt has 3 tokens"));
}

}  // namespace
}  // namespace snell
