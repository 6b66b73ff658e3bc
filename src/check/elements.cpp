#include "check/elements.hpp"

#include <algorithm>
#include <cstring>

namespace snell {
namespace {

constexpr int64_t page_elements = 1 << 14;
constexpr size_t most_pages = 1 << 12;

}  // namespace

Elements::Elements(DType type, int64_t count, const std::string& pattern)
    : type_(type),
      count_(count),
      period_(static_cast<int64_t>(pattern.size() / size_of(type))),
      address_(pattern.data()) {}

Elements::Elements(DType type, int64_t count, Backend& backend, const void* address)
    : type_(type),
      count_(count),
      address_(static_cast<const char*>(address)),
      device_(backend.shares_host_memory() ? nullptr : &backend) {}

const char* Elements::page(int64_t number) {
  if (last_page_.first == number) return last_page_.second;
  if (pages_.size() == most_pages) pages_.clear();
  std::string& bytes = pages_[number];
  if (bytes.empty()) {
    const int64_t first = number * page_elements;
    bytes.resize(std::min(page_elements, count_ - first) * size_of(type_));
    device_->copy(bytes.data(), address_ + first * size_of(type_), bytes.size());
  }
  last_page_ = {number, bytes.data()};
  return bytes.data();
}

Scalar Elements::at(int64_t offset) {
  if (count_ == 0) return {};
  offset = std::clamp<int64_t>(offset, 0, count_ - 1);
  if (period_ > 0) offset %= period_;
  const char* start = address_;
  if (device_) {
    start = page(offset / page_elements);
    offset %= page_elements;
  }
  if (type_ != DType::F32) return read_element(type_, start, offset);
  float value = 0;
  std::memcpy(&value, start + offset * sizeof(value), sizeof(value));
  return Scalar::from_real(value);
}

}  // namespace snell
