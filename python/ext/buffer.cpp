// Element types, devices and buffers, which trade memory with other libraries through DLPack.
#include <nanobind/ndarray.h>

#include <cctype>

#include "bindings.hpp"
#include "graph/base.hpp"
#include "runtime/backend.hpp"

namespace snell::python {
namespace {

constexpr int type_count = static_cast<int>(DType::F64) + 1;

nb::dlpack::dtype to_dlpack(DType type) {
  using Code = nb::dlpack::dtype_code;
  // DLPack 1.1's kDLFloat8_e4m3fn and kDLFloat8_e5m2.
  if (type == DType::E4M3 || type == DType::E5M2)
    return {uint8_t(type == DType::E4M3 ? 10 : 12), 8, 1};
  const Code code = type == DType::Bool   ? Code::Bool
                    : type == DType::BF16 ? Code::Bfloat
                    : is_float(type)      ? Code::Float
                    : is_signed(type)     ? Code::Int
                                          : Code::UInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(type)), 1};
}

DType from_dlpack(nb::dlpack::dtype given) {
  for (int type = 0; type < type_count; type++) {
    if (to_dlpack(static_cast<DType>(type)) == given) return static_cast<DType>(type);
  }
  fail("an array must hold bools, integers, or floats of 8 to 64 bits");
}

int ordinal_of(const Buffer& buffer) {
  if (!buffer.on_host() && !buffer.device()->name().starts_with("cuda:"))
    fail("a buffer on {} cannot be shared; copy it to the host", buffer.device()->name());
  return buffer.on_host() ? 0 : std::stoi(buffer.device()->name().substr(sizeof("cuda")));
}

int kind_of(const Buffer& buffer) {
  return buffer.on_host() ? nb::device::cpu::value : nb::device::cuda::value;
}

nb::object export_dlpack(nb::pointer_and_handle<Buffer> self, const nb::kwargs& options) {
  const Buffer& buffer = *self.p;
  const std::vector<size_t> shape(buffer.shape().begin(), buffer.shape().end());
  nb::ndarray<nb::array_api> array(buffer.data(), shape.size(), shape.data(), self.h, nullptr,
                                   to_dlpack(buffer.dtype()), kind_of(buffer), ordinal_of(buffer));
  // DLPack has the producer finish before the consumer's stream reads, unless that stream is -1.
  // A new buffer may still be being zeroed, and a shared one may be waiting for its own producer.
  if (!buffer.on_host() && !options.get("stream", nb::none()).equal(nb::int_(-1))) {
    const nb::gil_scoped_release release;
    Backend& backend = *buffer.device()->backend();
    backend.finish(backend.own_queue());
  }
  return array.cast().attr("__dlpack__")(**options);
}

}  // namespace

Buffer to_buffer(nb::handle given) {
  if (nb::isinstance<Buffer>(given)) return nb::cast<Buffer>(given);
  const auto array = std::make_shared<nb::ndarray<nb::ro, nb::c_contig>>();
  if (given.is_none() || !nb::try_cast(given, *array, false))
    fail("this {} is not a dense row-major array", nb::inst_name(given).c_str());
  const DType type = from_dlpack(array->dtype());
  const std::vector<int64_t> shape(array->shape_ptr(), array->shape_ptr() + array->ndim());
  if (array->device_type() == nb::device::cpu::value)
    return Buffer::wrap(type, shape, array->data(), array);
  if (array->device_type() != nb::device::cuda::value)
    fail("an array must be on the CPU or on a CUDA device");
  const Device device(fmt::format("cuda:{}", array->device_id()));
  const auto stream = reinterpret_cast<uintptr_t>(device.backend()->own_queue());
  nb::module_::import_("snell._streams").attr("make_stream_wait")(stream, given);
  return Buffer::wrap(type, shape, array->data(), device, array);
}

void require_writable(nb::handle given, const char* role, const std::string& name) {
  nb::ndarray<> writable;
  nb::ndarray<nb::ro> readable;
  if (!nb::try_cast(given, writable, false) && nb::try_cast(given, readable, false))
    fail("the array for the {} '{}' is read-only", role, name);
}

Buffers to_buffers(const nb::dict& arrays) {
  Buffers buffers;
  for (const auto& [name, array] : arrays) buffers[nb::str(name).c_str()] = to_buffer(array);
  return buffers;
}

void bind_buffer(nb::module_& module) {
  nb::enum_<DType> types(module, "DType", "An element type.");
  for (int type = 0; type < type_count; type++) {
    std::string name(name_of(static_cast<DType>(type)));
    for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
    types.value(name.c_str(), static_cast<DType>(type));
  }

  nb::class_<Device>(module, "Device", "Where programs run and buffers live.")
      .def(nb::init<std::string_view, int>(), "name"_a = "auto", "threads"_a = 0)
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("description", &Device::description)
      .def("__repr__", [](const Device& self) { return fmt::format("Device('{}')", self.name()); });

  nb::class_<Buffer>(module, "Buffer", "A dense array, which `from_dlpack` takes without a copy.")
      .def(
          "__init__", [](Buffer* self, nb::handle array) { new (self) Buffer(to_buffer(array)); },
          "array"_a, "Shares the array's memory.")
      .def_prop_ro("dtype", &Buffer::dtype)
      .def_prop_ro("shape", &Buffer::shape)
      .def("to", &Buffer::to, "device"_a)
      .def("to_host", &Buffer::to_host)
      .def("__dlpack__", export_dlpack,
           nb::sig("def __dlpack__(self, **options: typing.Any) -> typing.Any"))
      .def(
          "__dlpack_device__",
          [](const Buffer& self) { return nb::make_tuple(kind_of(self), ordinal_of(self)); },
          nb::sig("def __dlpack_device__(self) -> tuple[int, int]"))
      .def("__repr__", [](const Buffer& self) {
        return fmt::format("Buffer({}[{}])", name_of(self.dtype()), join(self.shape(), ", "));
      });
}

}  // namespace snell::python
