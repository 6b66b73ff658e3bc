#include "snell/state_copies.hpp"

#include <algorithm>
#include <map>
#include <mutex>

namespace snell {

struct StateOriginals::Data {
  /// A graph knows only its buffers, so their owner is found by address.
  struct Owners {
    std::mutex mutex;
    std::map<const void*, std::shared_ptr<Data>> by_address;
  };
  static Owners& owners() {
    static Owners& all = *new Owners;  // An owner may be destroyed during exit.
    return all;
  }

  std::vector<std::shared_ptr<StateCopies>> copies;
};

StateOriginals::StateOriginals() : data_(std::make_shared<Data>()) {}

StateOriginals::~StateOriginals() {
  const std::scoped_lock lock(Data::owners().mutex);
  std::erase_if(Data::owners().by_address,
                [&](const auto& entry) { return entry.second == data_; });
}

void StateOriginals::add(const Buffer& original) {
  const std::scoped_lock lock(Data::owners().mutex);
  if (original.bytes() > 0) Data::owners().by_address[original.data()] = data_;
}

void StateOriginals::write_back() const {
  for (const auto& copies : data_->copies) copies->write_back();
}

void StateOriginals::copy_again(const Buffer& original) const {
  for (const auto& copies : data_->copies) copies->copy_again(original);
}

bool StateOriginals::attach(const Buffer& original, const std::shared_ptr<StateCopies>& copies) {
  std::unique_lock lock(Data::owners().mutex);
  const auto found = Data::owners().by_address.find(original.data());
  if (found == Data::owners().by_address.end()) return false;
  const std::shared_ptr<Data> owner = found->second;
  lock.unlock();

  if (std::ranges::count(owner->copies, copies) > 0) return true;
  for (const auto& earlier : owner->copies) earlier->write_back();
  // Copies that nothing else refers to can never change again.
  std::erase_if(owner->copies, [](const auto& earlier) { return earlier.use_count() == 1; });
  owner->copies.push_back(copies);
  return true;
}

}  // namespace snell
