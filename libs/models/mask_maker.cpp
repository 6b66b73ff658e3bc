#include "mask_maker.hpp"

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <latch>
#include <thread>

namespace snell::models {
namespace {

/// A model on the CPU needs the cores itself. Beside a GPU, the server needs some.
unsigned mask_threads(const Device& device) {
  return device.is_cpu() ? 1 : std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U);
}

}  // namespace

MaskMaker::MaskMaker(int64_t max_batch, int64_t vocabulary, const Device& device)
    : bits_(Buffer::for_upload(DType::I32, {max_batch, mask_words(vocabulary)}, device)),
      threads_(std::make_unique<boost::asio::thread_pool>(mask_threads(device))) {}

MaskMaker::~MaskMaker() = default;

void MaskMaker::fill(size_t row, Sequence& sequence, std::optional<std::string>& failure) const {
  const int64_t words = bits_.shape()[1];
  uint32_t* bits = static_cast<uint32_t*>(bits_.data()) + row * words;
  std::fill_n(bits, words, UINT32_MAX);
  try {
    if (sequence.matcher) std::ranges::copy(sequence.matcher->mask_after(sequence.answer()), bits);
  } catch (const std::exception& error) {
    failure = error.what();
  }
}

void MaskMaker::discard(std::unique_ptr<constraint::Matcher> matcher) {
  boost::asio::post(*threads_, [last_owner = std::move(matcher)] {});
}

Buffer MaskMaker::make_during(const std::function<void()>& step,
                              std::span<Sequence* const> sequences,
                              std::span<std::optional<std::string>> failures) {
  // Each task owns the latch too, since it may still be inside it when the wait ends.
  const auto done = std::make_shared<std::latch>(std::ssize(sequences));
  // Waking a thread takes a while, so this one wakes only the first before it starts the device.
  boost::asio::post(*threads_, [=, this] {
    for (size_t row = 0; row < sequences.size(); row++) {
      boost::asio::post(*threads_, [=, this] {
        fill(row, *sequences[row], failures[row]);
        done->count_down();
      });
    }
  });
  try {
    step();
  } catch (...) {
    done->wait();
    throw;
  }
  done->wait();
  return Buffer::wrap(DType::I32, {std::ssize(sequences), bits_.shape()[1]}, bits_.data());
}

}  // namespace snell::models
