#include "snell/buffer.hpp"

#include <cstring>
#include <numeric>

#include "graph/base.hpp"
#include "graph/scalar.hpp"
#include "runtime/backend.hpp"

namespace snell {
namespace {

std::vector<int64_t> checked(std::vector<int64_t> shape) {
  double count = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail("buffer: the shape [{}] has a negative size", join(shape, ", "));
    count *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (count > 0x1p56)
    throw OutOfMemory(
        fmt::format("buffer: the shape [{}] is larger than any memory", join(shape, ", ")));
  return shape;
}

}  // namespace

Buffer::Buffer(DType type, std::vector<int64_t> shape)
    : type_(type), shape_(checked(std::move(shape))), data_(allocate_host(bytes())) {}

Buffer::Buffer(DType type, std::vector<int64_t> shape, const Device& device)
    : type_(type), shape_(checked(std::move(shape))), data_(device.backend()->allocate(bytes())) {
  if (!device.backend()->shares_host_memory()) backend_ = device.backend();
}

Buffer Buffer::wrap(DType type, std::vector<int64_t> shape, const void* data,
                    std::shared_ptr<const void> owner) {
  Buffer buffer;
  buffer.type_ = type;
  buffer.shape_ = checked(std::move(shape));
  if (!data && buffer.bytes() > 0) fail("buffer: the address is null");
  buffer.data_ =
      std::shared_ptr<void>(const_cast<void*>(data), [owner = std::move(owner)](void*) {});
  return buffer;
}

Buffer Buffer::wrap(DType type, std::vector<int64_t> shape, const void* data, const Device& device,
                    std::shared_ptr<const void> owner) {
  Buffer buffer = wrap(type, std::move(shape), data, std::move(owner));
  if (!device.backend()->shares_host_memory()) buffer.backend_ = device.backend();
  return buffer;
}

int64_t Buffer::numel() const {
  return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies());
}

bool Buffer::is_on(const Device& device) const {
  return backend_ ? backend_ == device.backend() : device.backend()->shares_host_memory();
}

Buffer Buffer::to(const Device& device) const {
  if (is_on(device)) return *this;
  Buffer copy(type_, shape_, device);
  copy.write(to_host().data(), bytes());
  return copy;
}

Buffer Buffer::to_host() const {
  if (on_host()) return *this;
  Buffer copy(type_, shape_);
  read(type_, copy.data());
  return copy;
}

std::optional<Device> Buffer::device() const {
  return backend_ ? std::optional(Device(backend_)) : std::nullopt;
}

void Buffer::write(const void* from, size_t count) const {
  if (count != bytes()) {
    fail("buffer: {}[{}] holds {} bytes, and {} were given", name_of(type_), join(shape_, ", "),
         bytes(), count);
  }
  if (count == 0) return;
  if (backend_) return backend_->copy(data(), from, count);
  std::memmove(data(), from, count);
}

void Buffer::read(DType expected, void* to) const {
  if (expected != type_)
    fail("buffer: the elements are {}, not {}", name_of(type_), name_of(expected));
  if (bytes() == 0) return;
  if (backend_) return backend_->copy(to, data(), bytes());
  std::memcpy(to, data(), bytes());
}

std::vector<double> Buffer::to_doubles() const {
  const Buffer host = to_host();
  std::vector<double> values(numel());
  for (int64_t i = 0; i < std::ssize(values); i++)
    values[i] = to_double(type_, read_element(type_, host.data(), i));
  return values;
}

Buffer Buffer::from_doubles(DType type, std::vector<int64_t> shape,
                            const std::vector<double>& values) {
  Buffer buffer(type, std::move(shape));
  if (buffer.numel() != std::ssize(values))
    fail("buffer: [{}] cannot hold {} values", join(buffer.shape(), ", "), values.size());
  for (int64_t i = 0; i < std::ssize(values); i++)
    write_element(type, buffer.data(), i, make_scalar(type, values[i]));
  return buffer;
}

}  // namespace snell
