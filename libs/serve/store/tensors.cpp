#include "serve/store/tensors.hpp"

#include <fmt/core.h>

#include <cstring>

#include "snell/error.hpp"

namespace snell::serve {
namespace {

using nlohmann::json;

/// By DType.
constexpr std::string_view datatypes[] = {"BOOL",  "INT8",   "UINT8", "INT16",  "UINT16",
                                          "INT32", "UINT32", "INT64", "UINT64", "",
                                          "",      "FP16",   "BF16",  "FP32",   "FP64"};
constexpr size_t most_axes = 16;

DType type_named(const std::string& datatype) {
  const auto* found = std::ranges::find(datatypes, datatype);
  if (datatype.empty() || found == std::end(datatypes))
    throw Error(fmt::format("the datatype '{:.40}' is not supported", datatype));
  return static_cast<DType>(found - datatypes);
}

std::vector<int64_t> read_shape(const json& list) {
  std::vector<int64_t> shape;
  for (const json& size : list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > INT64_MAX || list.size() > most_axes)
      throw Error("'shape' must be up to 16 whole numbers that are not negative");
    shape.push_back(size);
  }
  return shape;
}

void flatten_into(std::vector<const json*>& elements, const json& value) {
  if (!value.is_array()) return elements.push_back(&value);
  for (const json& item : value) flatten_into(elements, item);
}

/// In two's complement.
uint64_t integer_bits(DType type, const json& value) {
  if (type == DType::Bool && value.is_boolean()) return value.get<bool>();
  const uint64_t most = UINT64_MAX >> (64 - 8 * size_of(type) + is_signed(type));
  const uint64_t bits = value.is_number_integer() ? value.get<uint64_t>() : 0;
  const bool fits =
      value.is_number_unsigned() || bits == 0 ? bits <= most : is_signed(type) && ~bits <= most;
  if (type != DType::Bool && value.is_number_integer() && fits) return bits;
  throw Error(fmt::format("{:.40} is not a value of {}", json_text(value), datatype_of(type)));
}

Buffer from_elements(DType type, const std::vector<int64_t>& shape,
                     const std::vector<const json*>& elements) {
  if (is_float(type)) {
    std::vector<double> values;
    for (const json* element : elements) {
      if (!element->is_number())
        throw Error(fmt::format("{:.40} is not a number", json_text(*element)));
      values.push_back(*element);
    }
    return Buffer::from_doubles(type, shape, values);
  }
  Buffer tensor(type, shape);
  for (size_t i = 0; i < elements.size(); i++) {
    const uint64_t bits = integer_bits(type, *elements[i]);
    std::memcpy(static_cast<char*>(tensor.data()) + i * size_of(type), &bits, size_of(type));
  }
  return tensor;
}

Buffer read_tensor(const json& entry, std::string_view& data) {
  const DType type = type_named(need_member(entry, "datatype", ""));
  const std::vector<int64_t> shape = read_shape(need_member(entry, "shape", json::array()));
  double count = 1;
  double room = 1;  // An empty tensor's other sizes must be sane too.
  for (const int64_t size : shape) {
    count *= static_cast<double>(size);
    room *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (room > 0x1p48) throw Error("its shape is larger than any memory");
  allow_parameter(entry, "binary_data_size");
  if (!entry.contains("parameters") || entry["parameters"].empty()) {
    std::vector<const json*> elements;
    flatten_into(elements, need_member(entry, "data", json::array()));
    if (static_cast<double>(elements.size()) != count)
      throw Error(fmt::format("its shape holds {:.0f} elements, not {}", count, elements.size()));
    return from_elements(type, shape, elements);
  }
  const json& stated = entry["parameters"]["binary_data_size"];
  const size_t bytes = static_cast<size_t>(count) * size_of(type);
  if (find_member(entry, "data", json::array()))
    throw Error("it has both 'data' and 'binary_data_size'");
  if (stated != bytes)
    throw Error(fmt::format("its shape holds {} bytes, not {:.40}", bytes, json_text(stated)));
  if (bytes > data.size())
    throw Error(fmt::format("it has {} bytes, and only {} follow the JSON", bytes, data.size()));
  Buffer tensor(type, shape);
  tensor.write(data.data(), bytes);
  data.remove_prefix(bytes);
  for (size_t i = 0; type == DType::Bool && i < bytes; i++) {
    uint8_t& truth = static_cast<uint8_t*>(tensor.data())[i];
    truth = truth != 0;
  }
  return tensor;
}

OrderedJson integer_json(DType type, const char* element) {
  if (type == DType::Bool) return *element != 0;
  uint64_t bits = 0;
  std::memcpy(&bits, element, size_of(type));
  const size_t spare = 64 - 8 * size_of(type);
  if (is_signed(type)) return static_cast<int64_t>(bits << spare) >> spare;
  return bits;
}

}  // namespace

std::string_view datatype_of(DType type) { return datatypes[static_cast<size_t>(type)]; }

const json* find_member(const json& object, const char* name, const json& example) {
  if (!object.is_object())
    throw Error(fmt::format("an object is needed in place of {:.40}", json_text(object)));
  const auto found = object.find(name);
  if (found == object.end() || found->is_null()) return nullptr;
  if (found->type() != example.type())
    throw Error(fmt::format("'{}' must be of the type {}", name, example.type_name()));
  return &*found;
}

const json& need_member(const json& object, const char* name, const json& example) {
  const json* member = find_member(object, name, example);
  if (!member) throw Error(fmt::format("'{}' is missing", name));
  return *member;
}

void allow_parameter(const json& object, std::string_view known) {
  const json* parameters = find_member(object, "parameters", json::object());
  if (!parameters) return;
  for (const auto& entry : parameters->items()) {
    if (entry.key() != known)
      throw Error(fmt::format("the parameter '{:.100}' is not supported", entry.key()));
  }
}

Buffers read_tensors(const json& list, std::string_view data) {
  Buffers tensors;
  for (const json& entry : list) {
    const std::string name = need_member(entry, "name", "");
    try {
      if (!tensors.emplace(name, read_tensor(entry, data)).second) throw Error("it is given twice");
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      throw Error(fmt::format("the tensor '{:.100}': {}", name, error.what()));
    }
  }
  if (!data.empty()) throw Error(fmt::format("{} bytes follow the last tensor", data.size()));
  return tensors;
}

OrderedJson write_tensor(const std::string& name, const Buffer& tensor, std::string* data) {
  const DType type = tensor.dtype();
  const auto* bytes = static_cast<const char*>(tensor.data());
  OrderedJson entry = {{"name", name}, {"datatype", datatype_of(type)}, {"shape", tensor.shape()}};
  if (data) {
    data->append(bytes, tensor.bytes());
    entry["parameters"] = {{"binary_data_size", tensor.bytes()}};
    return entry;
  }
  OrderedJson& elements = entry["data"] = OrderedJson::array();
  const std::vector<double> reals = is_float(type) ? tensor.to_doubles() : std::vector<double>();
  for (int64_t i = 0, count = tensor.numel(); i < count; i++) {
    elements.push_back(!is_float(type)      ? integer_json(type, bytes + i * size_of(type))
                       : type == DType::F64 ? json_number(reals[i])
                                            : json_number(static_cast<float>(reals[i])));
  }
  return entry;
}

TensorMessage binary_message(const Buffers& tensors) {
  TensorMessage message;
  json& list = message.head["tensors"] = json::array();
  for (const auto& [name, tensor] : tensors)
    list.push_back(json(write_tensor(name, tensor, &message.data)));
  return message;
}

}  // namespace snell::serve
