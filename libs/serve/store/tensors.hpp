// Tensors in the format of the Open Inference Protocol, which clients use. The store and its worker
// processes exchange tensors in the same format.
#pragma once

#include "formats/json.hpp"
#include "snell/graph.hpp"

namespace snell::serve {

/// JSON, and then the data of the tensors in it that have a `binary_data_size`, in order.
struct TensorMessage {
  nlohmann::json head = nlohmann::json::object();
  std::string data;
};

/// "FP32" and so on. Empty for a type that the protocol lacks.
std::string_view datatype_of(DType type);

/// The member of an object, or null. Throws Error if it is of another kind than `example`.
const nlohmann::json* find_member(const nlohmann::json& object, const char* name,
                                  const nlohmann::json& example);
const nlohmann::json& need_member(const nlohmann::json& object, const char* name,
                                  const nlohmann::json& example);
/// Throws Error, naming it, if `object` has a parameter that is not `known`.
void allow_parameter(const nlohmann::json& object, std::string_view known);

/// The list is untrusted, so a tensor is allocated only after checking that all its data is there.
Buffers read_tensors(const nlohmann::json& list, std::string_view data);
/// The tensor's entry in a list. With `data`, its elements are appended there.
OrderedJson write_tensor(const std::string& name, const Buffer& tensor, std::string* data);
/// {"tensors": […]}
TensorMessage binary_message(const Buffers& tensors);

}  // namespace snell::serve
