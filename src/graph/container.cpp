#include "graph/container.hpp"

#include <charconv>
#include <cstring>

#include "snell/file_draft.hpp"

namespace snell {
namespace {

using File = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { std::fclose(file); })>;

}  // namespace

std::string_view raw_bytes(const Buffer& host) {
  return {static_cast<const char*>(host.data()), host.bytes()};
}

void write_container(const std::filesystem::path& path, const FileFormat& format,
                     std::string_view description, const std::vector<Buffer>& data) {
  FileDraft draft(path);
  draft.write(fmt::format("snell {} {} {} {}\n", format.kind, format.version, description.size(),
                          checksum(description)));
  draft.write(description);
  for (const Buffer& tensor : data) draft.write(raw_bytes(tensor.to_host()));
  draft.publish_durably();
}

void Container::open(const std::filesystem::path& path, const FileFormat& format,
                     const std::function<void(Container&)>& use) {
  try {
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(path, error);
    if (error) fail("{}", error.message());
    const File file(std::fopen(path.c_str(), "rbe"));
    if (!file) fail("{}", std::strerror(errno));
    Container container(file.get(), size, format);
    use(container);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("cannot load {}: {}", path.string(), error.what());
  }
}

Container::Container(std::FILE* file, uintmax_t size, const FileFormat& format)
    : file_(file), unread_(size) {
  const std::string magic = fmt::format("snell {} ", format.kind);
  char first[80] = {};
  if (!std::fgets(first, sizeof(first), file_) || !std::string_view(first).starts_with(magic))
    fail("it is not a {} file", format.kind);
  WordReader line{first + magic.size()};
  unread_ -= std::strlen(first);
  if (unread_ == 0 && !line.rest.ends_with('\n')) fail("it is cut short in its first line");
  const int64_t found = line.number();
  if (found < 1) fail("it is damaged: there is no version {}", found);
  if (found > format.version) {
    fail("its format is version {}, and this Snell reads up to {}: upgrade it", found,
         format.version);
  }
  version_ = static_cast<int>(found);
  const size_t bytes = line.count(INT64_MAX);
  require(static_cast<double>(bytes));
  if (bytes > format.longest_description)
    fail("it has {} bytes of description; the limit is {}", bytes, format.longest_description);
  description_.resize(bytes);
  fill(description_.data(), bytes, line.word(), "the description");
}

void Container::require(double bytes) const {
  if (bytes > static_cast<double>(unread_))
    fail("it is cut short: {:.0f} more bytes are needed, and {} are left", bytes, unread_);
}

void Container::fill(void* to, size_t bytes, std::string_view expected, std::string_view what) {
  if (std::fread(to, 1, bytes, file_) != bytes) fail("reading it failed");
  unread_ -= bytes;
  if (checksum({static_cast<char*>(to), bytes}) != expected)
    fail("it is damaged: {} does not match its checksum", what);
}

Buffer Container::read(DType type, const std::vector<int64_t>& shape,
                       std::string_view expected_checksum) {
  auto bytes = static_cast<double>(size_of(type));
  for (const int64_t size : shape) bytes *= static_cast<double>(size);
  require(bytes);
  Buffer host(type, shape);
  fill(host.data(), host.bytes(), expected_checksum, "the data of a tensor");
  return host;
}

void Container::expect_end() const {
  if (unread_ > 0) fail("it is damaged: {} bytes follow its end", unread_);
}

std::string_view WordReader::take(size_t length) {
  if (length >= rest.size()) fail("it is damaged: an entry is incomplete");
  const std::string_view taken = rest.substr(0, length);
  rest.remove_prefix(length + 1);
  return taken;
}

int64_t WordReader::number() {
  const std::string_view digits = word();
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size())
    fail("it is damaged: a number is not one");
  return value;
}

size_t WordReader::count(size_t limit) {
  const int64_t value = number();
  if (static_cast<size_t>(value) >= limit) fail("it is damaged: {} is out of range", value);
  return value;
}

}  // namespace snell
