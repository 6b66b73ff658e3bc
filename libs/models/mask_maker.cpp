#include "mask_maker.hpp"

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <latch>
#include <thread>

namespace snell::models {
namespace {

/// The server needs some of the cores.
unsigned mask_threads() { return std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U); }

}  // namespace

MaskMaker::MaskMaker(int64_t most_rows, int64_t vocabulary)
    : bits_(DType::I32, {most_rows, mask_words(vocabulary)}),
      threads_(std::make_unique<boost::asio::thread_pool>(mask_threads())) {}

MaskMaker::~MaskMaker() = default;

void MaskMaker::fill(size_t row, Sequence* sequence, std::optional<std::string>& failure) const {
  const int64_t words = bits_.shape()[1];
  uint32_t* bits = static_cast<uint32_t*>(bits_.data()) + row * words;
  std::fill_n(bits, words, UINT32_MAX);
  try {
    if (sequence && sequence->matcher)
      std::ranges::copy(sequence->matcher->mask_after(sequence->answer()), bits);
  } catch (const std::exception& error) {
    failure = error.what();
  }
}

void MaskMaker::discard(std::unique_ptr<constraint::Matcher> matcher) {
  boost::asio::post(*threads_, [last_owner = std::move(matcher)] {});
}

Buffer MaskMaker::make(std::span<Sequence* const> sequences,
                       std::span<std::optional<std::string>> failures) {
  // Each task owns the latch too, since it may still be inside it when the wait ends.
  const auto done = std::make_shared<std::latch>(std::ssize(sequences));
  for (size_t row = 0; row < sequences.size(); row++) {
    boost::asio::post(*threads_, [=, this] {
      fill(row, sequences[row], failures[row]);
      done->count_down();
    });
  }
  done->wait();
  return Buffer::wrap(DType::I32, {std::ssize(sequences), bits_.shape()[1]}, bits_.data());
}

}  // namespace snell::models
