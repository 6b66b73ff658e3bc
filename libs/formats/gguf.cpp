// Joining the parts of a GGUF model.
#include "snell/gguf.hpp"

#include <fmt/format.h>

#include "gguf_part.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;
using enum GgufPart::Arity;

/// The first part of the model that `given` belongs to, with the tensors of all the parts.
GgufPart join_parts(GgufPart given) {
  const int64_t count = given.integer_or("split.count", 1);
  if (count <= 1) return given;
  const std::optional<SplitName> name = SplitName::parse(given.path.filename().string());
  if (!name || name->count != count) {
    throw file_error(given.path, fmt::format("is one of {0} parts, so its name must be like "
                                             "NAME-00001-of-{0:05}.gguf",
                                             count));
  }
  std::optional<GgufPart> whole;
  int64_t number = 0;
  for (const std::string& file : name->all_parts()) {
    const fs::path path = given.path.parent_path() / file;
    if (!has_file(path)) {
      throw file_error(path, fmt::format("is missing; the model needs all its {} parts", count));
    }
    GgufPart part(path);
    if (part.integer_or("split.no", -1) != number++ || part.integer_or("split.count", 1) != count) {
      throw file_error(path, fmt::format("is not part {} of {}, as its name says", number, count));
    }
    if (!whole) {
      whole = std::move(part);
      continue;
    }
    whole->tensors.merge(part.tensors);
    if (!part.tensors.empty()) {
      throw file_error(path, fmt::format("has tensor '{}', and so has an earlier part",
                                         part.tensors.begin()->first));
    }
  }
  const int64_t found = std::ssize(whole->tensors);
  if (const int64_t stated = whole->integer_or("split.tensors.count", found); stated != found) {
    throw file_error(whole->path, fmt::format("expects {} tensors, but the parts have {}; they may "
                                              "be of different models",
                                              stated, found));
  }
  return std::move(*whole);
}

}  // namespace

struct Gguf::Contents {
  GgufPart first;
  Checkpoint tensors;
};

Gguf::Gguf(const fs::path& file) {
  GgufPart whole = join_parts(GgufPart(file));
  const Checkpoint tensors(std::make_shared<Checkpoint::Contents>(
      Checkpoint::Contents{whole.path, std::move(whole.tensors)}));
  contents_ = std::make_shared<Contents>(Contents{std::move(whole), tensors});
}

const fs::path& Gguf::path() const { return contents_->first.path; }
const Checkpoint& Gguf::tensors() const { return contents_->tensors; }

std::vector<std::string> Gguf::keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : contents_->first.metadata) keys.emplace_back(key);
  return keys;
}

bool Gguf::contains(std::string_view key) const { return contents_->first.metadata.contains(key); }

int64_t Gguf::integer(std::string_view key) const { return contents_->first.integers(key, One)[0]; }
double Gguf::real(std::string_view key) const { return contents_->first.reals(key, One)[0]; }
std::string Gguf::text(std::string_view key) const { return contents_->first.texts(key, One)[0]; }

std::vector<int64_t> Gguf::integers(std::string_view key) const {
  return contents_->first.integers(key, Any);
}

std::vector<double> Gguf::reals(std::string_view key) const {
  return contents_->first.reals(key, Any);
}

std::vector<std::string> Gguf::texts(std::string_view key) const {
  return contents_->first.texts(key, Any);
}

}  // namespace snell
