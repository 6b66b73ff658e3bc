#include "embed/batcher.hpp"

#include <gmock/gmock.h>

#include <future>
#include <latch>
#include <utility>

namespace snell::embed {
namespace {

using testing::ElementsAre;
using Lengths = std::vector<size_t>;

std::vector<EmbeddingInput> inputs_of(const Lengths& lengths) {
  std::vector<EmbeddingInput> inputs(lengths.size());
  for (size_t i = 0; i < lengths.size(); i++) inputs[i].ids.resize(lengths[i]);
  return inputs;
}

/// The result of an input is its length, and one of 13 tokens makes its batch fail.
class Batching : public testing::Test {
 protected:
  Vectors run_batch(std::span<const EmbeddingInput* const> inputs) {
    Lengths& lengths = batches_.emplace_back();
    Vectors results;
    for (const EmbeddingInput* input : inputs) {
      lengths.push_back(input->ids.size());
      results.push_back({static_cast<float>(input->ids.size())});
    }
    if (std::ranges::count(lengths, 13) > 0) throw Error("unlucky");
    return results;
  }

  /// Starts a caller who stops after the first batch, so that the rest of its inputs wait, until
  /// `resume_` opens.
  std::future<Vectors> paused_caller(const Lengths& lengths) {
    auto results = std::async(std::launch::async, [this, lengths] {
      bool has_paused = false;
      return batcher_.run(inputs_of(lengths), [&](size_t) {
        if (std::exchange(has_paused, true)) return;
        paused_.count_down();
        resume_.wait();
      });
    });
    paused_.wait();
    return results;
  }

  std::vector<Lengths> batches_;
  std::latch paused_{1}, resume_{1};
  Batcher batcher_{std::bind_front(&Batching::run_batch, this), {.tokens = 30, .padding = 4}};
};

TEST_F(Batching, InputsOfSimilarLengthsShareABatchAndResultsKeepTheirOrder) {
  const Vectors results = batcher_.run(inputs_of({2, 10, 50, 9, 10, 3, 10}), {});
  EXPECT_EQ(results, (Vectors{{2}, {10}, {50}, {9}, {10}, {3}, {10}}));
  EXPECT_THAT(batches_, ElementsAre(Lengths{50}, Lengths{10, 10, 10}, Lengths{9}, Lengths{3, 2}));
}

TEST_F(Batching, ACallerWhoGivesUpHasNoMoreBatchesRun) {
  EXPECT_THROW(batcher_.run(inputs_of({30, 29, 28}), [](size_t) { throw Error("gone"); }), Error);
  EXPECT_EQ(batcher_.run(inputs_of({5}), {}), Vectors{{5}});
  EXPECT_THAT(batches_, ElementsAre(Lengths{30}, Lengths{5}));
}

TEST_F(Batching, AShortRequestWaitsForOnlyOneBatchOfALongOne) {
  auto long_request = paused_caller({30, 29, 28, 27});
  EXPECT_EQ(batcher_.run(inputs_of({5}), {}), Vectors{{5}});
  resume_.count_down();
  EXPECT_EQ(long_request.get(), (Vectors{{30}, {29}, {28}, {27}}));
  EXPECT_THAT(batches_,
              ElementsAre(Lengths{30}, Lengths{29}, Lengths{5}, Lengths{28}, Lengths{27}));
}

TEST_F(Batching, CallersShareABatch) {
  auto first = paused_caller({30, 6});
  EXPECT_EQ(batcher_.run(inputs_of({7}), {}), Vectors{{7}});
  resume_.count_down();
  EXPECT_EQ(first.get(), (Vectors{{30}, {6}}));
  EXPECT_THAT(batches_, ElementsAre(Lengths{30}, Lengths{6, 7}));
}

TEST_F(Batching, AFailedBatchFailsOnlyItsOwnCallers) {
  auto first = paused_caller({30, 13, 1});
  EXPECT_EQ(batcher_.run(inputs_of({25}), {}), Vectors{{25}});
  resume_.count_down();
  EXPECT_THROW(first.get(), Error);
  EXPECT_THAT(batches_, ElementsAre(Lengths{30}, Lengths{13}, Lengths{25}));
}

}  // namespace
}  // namespace snell::embed
