// Makes a batch's masks on several threads, while a GPU runs the model.
#pragma once

#include "sequence.hpp"

namespace boost::asio {
class thread_pool;
}

namespace snell::models {

class MaskMaker {
 public:
  MaskMaker(int64_t most_rows, int64_t vocabulary);
  ~MaskMaker();

  /// Returns a row of bits for each sequence, which last until the next call. A row allows every
  /// token if its sequence is null, has no constraint, or gets one of `failures`.
  Buffer make(std::span<Sequence* const> sequences, std::span<std::optional<std::string>> failures);
  /// Freeing what a matcher has learned can take as long as a step, so another thread does it.
  void discard(std::unique_ptr<constraint::Matcher> matcher);

 private:
  void fill(size_t row, Sequence* sequence, std::optional<std::string>& failure) const;

  Buffer bits_;
  std::unique_ptr<boost::asio::thread_pool> threads_;
};

}  // namespace snell::models
