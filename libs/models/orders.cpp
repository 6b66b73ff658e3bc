#include "orders.hpp"

#include <cstring>

#include "distributed/channel.hpp"
#include "snell/distributed.hpp"

namespace snell::models {
namespace {

template <class T>
void put(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
T take(std::string_view& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

std::string packed(const Order& order) {
  std::string bytes;
  put(bytes, order.action);
  put(bytes, order.program);
  put(bytes, order.search_seconds);
  for (const auto& [name, buffer] : order.inputs) {
    bytes.append(name).push_back('\0');
    put(bytes, buffer.shape().size());
    for (const int64_t size : buffer.shape()) put(bytes, size);
    bytes.append(static_cast<const char*>(buffer.data()), buffer.bytes());
  }
  return bytes;
}

Order unpacked(std::string_view bytes) {
  Order order{.action = take<Order::Action>(bytes),
              .program = take<ProgramKey>(bytes),
              .search_seconds = take<double>(bytes)};
  while (!bytes.empty()) {
    const std::string name = bytes.data();
    bytes.remove_prefix(name.size() + 1);
    std::vector<int64_t> shape(take<size_t>(bytes));
    for (int64_t& size : shape) size = take<int64_t>(bytes);
    const Buffer& buffer = order.inputs[name] = Buffer(DType::I32, shape);
    buffer.write(bytes.data(), buffer.bytes());
    bytes.remove_prefix(buffer.bytes());
  }
  return order;
}

/// Unlike a collective, it sleeps while it waits.
void wake_together() {
  while (!distributed::meet_other_ranks(std::chrono::hours(1))) continue;
}

}  // namespace

Followers::~Followers() {
  if (are_there_ && are_in_step_) send({Order::End});
}

void Followers::send(const Order& order) {
  if (are_resting_) wake_together();
  distributed::World().gather(packed(order));
  are_resting_ = order.action == Order::Rest;
}

void Followers::lead(const Order& order, const std::function<void()>& own_part) {
  if (!are_there_) return own_part();
  if (!are_in_step_)
    throw Error("the ranks have been out of step since an error: start them again");
  are_in_step_ = false;
  send(order);
  own_part();
  are_in_step_ = true;
}

void Followers::rest() {
  if (are_there_ && are_in_step_ && !are_resting_) send({Order::Rest});
}

void follow_orders(const std::function<void(const Order&)>& obey) {
  for (Order order{Order::Rest}; order.action != Order::End;) {
    if (order.action == Order::Rest) wake_together();
    order = unpacked(distributed::World().gather("")[0]);
    if (order.action == Order::Compile || order.action == Order::Run) obey(order);
  }
}

}  // namespace snell::models
