#include "gguf_choice.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "gguf_part.hpp"

namespace snell {
namespace {

/// Each model's files, by its name without the numbers of parts.
using Models = std::map<std::string, std::vector<std::string>>;

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

bool is_model(const std::string& file) {
  const std::string name = lower_case(std::filesystem::path(file).filename().string());
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  return file.ends_with(".gguf") && stays_inside(file) && !name.starts_with('.') &&
         !has("mmproj") && !has("imatrix") && !name.starts_with("mtp-");
}

Models models_among(std::span<const std::string> files) {
  Models models;
  for (const std::string& file : files) {
    if (!is_model(file)) continue;
    // Some repositories have a model both whole and split.
    if (const std::optional<SplitName> split = SplitName::parse(file)) {
      const std::string name = split->stem + ".gguf";
      if (!models.contains(name)) models[name] = split->all_parts();
    } else {
      models[file] = {file};
    }
  }
  return models;
}

/// F16 is no piece of BF16, nor Q4_K of Q4_K_M.
bool has_piece(const std::string& name, std::string_view tag) {
  const std::string text = '/' + lower_case(name) + '.';
  const std::string piece = lower_case(tag);
  for (size_t at = 0; (at = text.find(piece, at + 1)) != std::string::npos;) {
    const char after = text[at + piece.size()];
    if (std::isalnum(static_cast<unsigned char>(text[at - 1])) == 0 &&
        (after == '.' || after == '-')) {
      return true;
    }
  }
  return false;
}

Models with_tag(Models models, std::string_view tag) {
  if (const auto exact = models.find(std::string(tag)); exact != models.end()) return {*exact};
  std::erase_if(models, [&](const auto& model) { return !has_piece(model.first, tag); });
  return models;
}

std::string names_of(const Models& models) {
  std::vector<std::string_view> names;
  for (const auto& [name, parts] : models) names.push_back(name);
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

bool has_gguf_model(std::span<const std::string> files) {
  return std::ranges::any_of(files, is_model);
}

GgufChoice choose_gguf(std::span<const std::string> files, std::string_view tag) {
  const Models models = models_among(files);
  if (models.empty()) return {.problem = "there is no model in GGUF"};
  Models fitting = with_tag(models, tag.empty() ? "Q4_K_M" : tag);
  if (tag.empty() && fitting.empty()) fitting = with_tag(models, "Q8_0");
  if (tag.empty() && fitting.empty()) fitting = models;
  if (fitting.size() == 1) return {.parts = fitting.begin()->second};
  if (fitting.empty()) {
    return {.problem =
                fmt::format("there is no GGUF file for '{}', only {}", tag, names_of(models))};
  }
  return {.problem = fmt::format("several GGUF files fit; after a colon, give the name of one, or "
                                 "a piece that only it has: {}",
                                 names_of(fitting))};
}

}  // namespace snell
