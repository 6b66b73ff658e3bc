// The tile IR: what lowering makes of a schedule, and what the verifier refuses.
#include "host_cuda.hpp"
#include "plan/plan.hpp"
#include "random_schedules.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

using TileKind = TileOp::Kind;

/// The product of two 512 × 512 matrices, in its form with or without matrix instructions.
class TileProduct {
 public:
  explicit TileProduct(DType type) {
    Graph graph;
    graph.output("y",
                 linear(graph.input("x", {512, 512}, type), graph.input("w", {512, 512}, type)));
    const Plan plan = make_plan(graph, [](const Kernel&) { return 1.0; });
    nest_.emplace(derive_forms(*plan.steps.at(0).kernels.at(0), target_).at(type == DType::F16), 0);
  }

  TileProgram lowered(std::string_view schedule) const {
    return lower(nest_.value(), parse_schedule(nest_.value(), schedule).value(), target_);
  }

  /// What the verifier says once the first operation of this kind in the fold's loop is gone.
  std::string verdict_without(std::string_view schedule, TileKind kind) const {
    TileProgram program = lowered(schedule);
    verify(program, target_);
    TileOps& body = std::ranges::find(program.ops, TileKind::Steps, &TileOp::kind)->body;
    body.erase(std::ranges::find(body, kind, &TileOp::kind));
    try {
      verify(program, target_);
    } catch (const InternalError& error) {
      return error.what();
    }
    return "valid";
  }

 private:
  Target target_ = describe_cuda(h200());
  std::optional<Nest> nest_;
};

constexpr std::string_view two_slots = "i0:w4r2l4v4 i1:w2r2l8v4 k2:r8 x0:m2 x1:m2";
constexpr std::string_view one_slot = "i0:w4r2l4v4 i1:w2r2l8v4 k2:r8 x0:m1 x1:m1";
constexpr std::string_view in_rings = "i0:w4r2l8 i1:r8l4v2 k2:r8l4v2 x0:q3 x1:q3";

TEST(Tiles, TwoSlotsNeedOneBarrierInAStep) {
  EXPECT_EQ(to_string(TileProduct(DType::F32).lowered(two_slots)),
            R"(warps: 8 compute, 0 copy; shared memory: 16896 bytes
x0 = 2 × f32[i0:128, k2:8] in shared memory, by the threads
x1 = 2 × f32[i1:128, k2:8] in shared memory, by the threads
copy x0
copy x1
for steps of k2
  fetch x1, a step ahead
  fetch x0, a step ahead
  barrier
  fold k2 add0:f32[i0:128, i1:128] ← x0 ← x1
  copy x0, a step ahead
  copy x1, a step ahead
merge k2 add0:f32[i0:128, i1:128]
store p0:f32[i0:128, i1:128]
)");
}

TEST(Tiles, OneSlotNeedsABarrierBeforeItIsFilledAgain) {
  EXPECT_THAT(to_string(TileProduct(DType::F32).lowered(one_slot)),
              testing::HasSubstr("← x1\n  barrier\n  copy x0, a step ahead\n  copy x1"));
}

TEST(Tiles, AProductRunsOnIntoTheNextStep) {
  EXPECT_THAT(to_string(TileProduct(DType::F16).lowered(in_rings)),
              testing::HasSubstr("  wait, all but the last\n  release x0, all but the last\n"));
}

TEST(Tiles, TheVerifierNamesWhatIsMissing) {
  using testing::HasSubstr;
  const TileProduct floats(DType::F32), halves(DType::F16);
  EXPECT_THAT(floats.verdict_without(two_slots, TileKind::Barrier),
              HasSubstr("a read has no barrier"));
  EXPECT_THAT(halves.verdict_without(in_rings, TileKind::Take), HasSubstr("read without a slot"));
  EXPECT_THAT(halves.verdict_without(in_rings, TileKind::Copy), HasSubstr("nobody fills"));
  EXPECT_THAT(halves.verdict_without(in_rings, TileKind::Release), HasSubstr("never released"));
  EXPECT_THAT(halves.verdict_without(in_rings, TileKind::Wait),
              HasSubstr("while a product reads it"));
}

TEST(Tiles, AnIllegalScheduleSaysWhy) {
  const TileProduct halves(DType::F16);
  EXPECT_STREQ(halves.lowered("i0:w4r2l8 i1:r8l4v2 k2:r8l4v2 x0:q3").layout.problem,
               "the instruction reads that operand from shared memory");
  EXPECT_STREQ(halves.lowered("i0:w4r2l8 i1:r8l4v2 k2:r8l4v2 x0:q30 x1:q30").layout.problem,
               "it needs too much shared memory");
}

}  // namespace
}  // namespace snell
