#include "serve/store/interface.hpp"

#include <fmt/core.h>

#include <cstring>

#include "snell/error.hpp"

namespace snell::serve {
namespace {

using nlohmann::json;

constexpr size_t most_ports = 256, longest_port_name = 256;

Interface::Tensor declare_port(const Port& port, Interface& interface) {
  if (port.name.size() > longest_port_name || json::parse(json_text(port.name)) != port.name) {
    throw Error(fmt::format("the name '{:.40}' is not UTF-8 of up to {} bytes", port.name,
                            longest_port_name));
  }
  Interface::Tensor tensor{port.name, std::string(datatype_of(port.type))};
  if (tensor.datatype.empty())
    throw Error(fmt::format("'{}' is {}, which the protocol lacks", port.name, name_of(port.type)));
  int uses = 0;
  for (const Dim& size : port.shape) {
    const std::vector<std::string> symbols = size.symbols();
    uses += static_cast<int>(std::ranges::count(symbols, interface.batch));
    if (symbols == std::vector{interface.batch} && size.str() == interface.batch) {
      tensor.batch_axis = static_cast<int>(tensor.shape.size());
      interface.least_rows = size.min();
      interface.most_rows = size.max();
    }
    tensor.shape.push_back(size.constant().value_or(-1));
  }
  if (!interface.batch.empty() && (uses != 1 || tensor.batch_axis < 0)) {
    throw Error(fmt::format(
        "cannot batch along '{}': it must be the size of exactly one axis of each input and "
        "output, and '{}' is {:.200}",
        interface.batch, port.name, to_string(port.shape)));
  }
  return tensor;
}

/// Copies `count` places along `axis`, between tensors that are alike in their other sizes.
void copy_rows(const Buffer& to, int64_t to_row, const Buffer& from, int64_t from_row,
               int64_t count, int axis) {
  if (to.bytes() == 0 || from.bytes() == 0) return;
  size_t row = size_of(to.dtype());
  for (size_t later = axis + 1; later < to.shape().size(); later++) row *= to.shape()[later];
  const size_t to_step = row * to.shape()[axis], from_step = row * from.shape()[axis];
  for (size_t i = 0; i < to.bytes() / to_step; i++) {
    std::memcpy(static_cast<char*>(to.data()) + i * to_step + to_row * row,
                static_cast<char*>(from.data()) + i * from_step + from_row * row, count * row);
  }
}

std::vector<int64_t> with_rows(const Buffer& tensor, int axis, int64_t rows) {
  std::vector<int64_t> shape = tensor.shape();
  shape.at(axis) = rows;
  return shape;
}

}  // namespace

Interface::Interface(const Ports& ports, const std::string& symbol) : batch(symbol) {
  if (!ports.updates.empty()) {
    throw Error(
        fmt::format("the graph changes '{:.100}', and the store keeps nothing between requests",
                    ports.updates[0].name));
  }
  if (ports.outputs.empty()) throw Error("the graph has no output");
  if (ports.inputs.size() + ports.outputs.size() > most_ports)
    throw Error(fmt::format("the graph has more than {} inputs and outputs", most_ports));
  for (const Port& port : ports.inputs) inputs.push_back(declare_port(port, *this));
  for (const Port& port : ports.outputs) outputs.push_back(declare_port(port, *this));
}

Interface::Interface(const json& saved)
    : batch(saved.at("batch")),
      least_rows(saved.at("least_rows")),
      most_rows(saved.at("most_rows")) {
  for (auto [name, list] : {std::pair("inputs", &inputs), std::pair("outputs", &outputs)}) {
    for (const json& x : saved.at(name))
      list->push_back({x.at("name"), x.at("datatype"), x.at("shape"), x.at("batch_axis")});
  }
}

json Interface::saved() const {
  json all = {{"batch", batch}, {"least_rows", least_rows}, {"most_rows", most_rows}};
  for (auto [name, list] : {std::pair("inputs", &inputs), std::pair("outputs", &outputs)}) {
    all[name] = json::array();
    for (const Tensor& x : *list) {
      all[name].push_back({{"name", x.name},
                           {"datatype", x.datatype},
                           {"shape", x.shape},
                           {"batch_axis", x.batch_axis}});
    }
  }
  return all;
}

int64_t Interface::rows_of(const Buffers& request) const {
  for (const auto& entry : request) {
    if (std::ranges::count(inputs, entry.first, &Tensor::name) == 0)
      throw Error(fmt::format("the model has no input '{:.100}'", entry.first));
  }
  std::optional<int64_t> rows;
  for (const Tensor& input : inputs) {
    const auto found = request.find(input.name);
    if (found == request.end()) throw Error(fmt::format("the input '{}' is missing", input.name));
    const Buffer& given = found->second;
    const auto suits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
    if (datatype_of(given.dtype()) != input.datatype ||
        !std::ranges::equal(input.shape, given.shape(), suits)) {
      throw Error(fmt::format("the input '{}' must be {} {}, not {} {}", input.name, input.datatype,
                              json_text(input.shape), datatype_of(given.dtype()),
                              json_text(given.shape())));
    }
    if (batch.empty()) continue;
    const int64_t size = given.shape().at(input.batch_axis);
    if (size != rows.value_or(size))
      throw Error(fmt::format("'{}' is {} in one input and {} in another", batch, *rows, size));
    if (size < least_rows || size > most_rows)
      throw Error(
          fmt::format("'{}' is {}, but must be from {} to {}", batch, size, least_rows, most_rows));
    rows = size;
  }
  return rows.value_or(1);
}

bool Interface::can_join(const Buffers& a, const Buffers& b) const {
  return !batch.empty() && std::ranges::all_of(inputs, [&](const Tensor& input) {
    return with_rows(a.at(input.name), input.batch_axis, 0) ==
           with_rows(b.at(input.name), input.batch_axis, 0);
  });
}

Buffers Interface::join(std::span<const Buffers> requests) const {
  Buffers joined;
  for (const auto& [name, datatype, shape, axis] : inputs) {
    int64_t rows = 0;
    for (const Buffers& request : requests) rows += request.at(name).shape()[axis];
    const Buffer& first = requests[0].at(name);
    const Buffer& whole = joined[name] = Buffer(first.dtype(), with_rows(first, axis, rows));
    for (int64_t row = 0; const Buffers& request : requests) {
      const Buffer& part = request.at(name);
      copy_rows(whole, row, part, 0, part.shape()[axis], axis);
      row += part.shape()[axis];
    }
  }
  return joined;
}

Buffers Interface::cut(const Buffers& results, int64_t first_row, int64_t rows) const {
  Buffers parts;
  for (const auto& [name, datatype, shape, axis] : outputs) {
    const Buffer& whole = results.at(name);
    if (whole.shape().at(axis) < first_row + rows) throw Error("an output lacks some of the batch");
    const Buffer& part = parts[name] = Buffer(whole.dtype(), with_rows(whole, axis, rows));
    copy_rows(part, 0, whole, first_row, rows, axis);
  }
  return parts;
}

}  // namespace snell::serve
