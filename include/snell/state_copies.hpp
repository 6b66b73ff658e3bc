// A program that is split across devices updates copies of a state's buffers, and not the buffers
// themselves. This is how the buffers' owner, such as a TrainingState, stays in step with them.
#pragma once

#include <memory>

#include "snell/buffer.hpp"

namespace snell {

/// Whatever holds the copies, such as a rank's shards.
class StateCopies {
 public:
  virtual ~StateCopies() = default;
  /// If runs have changed the copies, writes their values into the original buffers.
  virtual void write_back() = 0;
  /// Gives the copy of `original`, if there is one, the original's values.
  virtual void copy_again(const Buffer& original) = 0;
};

/// The owner's side. It keeps the copies of its buffers alive, since they may hold the only values
/// that are up to date.
class StateOriginals {
 public:
  StateOriginals();
  StateOriginals(const StateOriginals&) = delete;
  StateOriginals& operator=(const StateOriginals&) = delete;
  ~StateOriginals();

  void add(const Buffer& original);
  /// Call this before reading the buffers.
  void write_back() const;
  /// Call this after writing one.
  void copy_again(const Buffer& original) const;

  /// Tells the owner of `original` about its copy, which is about to be made, and brings `original`
  /// up to date with any other copies. Returns false if it has no owner.
  static bool attach(const Buffer& original, const std::shared_ptr<StateCopies>& copies);

 private:
  struct Data;
  std::shared_ptr<Data> data_;
};

}  // namespace snell
