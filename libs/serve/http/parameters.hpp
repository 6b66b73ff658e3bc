// Reading a request's JSON, with errors that name the parameter.
#pragma once

#include <optional>
#include <set>

#include "formats/json.hpp"
#include "serve/http/http.hpp"

namespace snell::serve {

/// Whether it is a list of token ids, each of them under `vocabulary`.
bool is_id_list(const OrderedJson& value, uint64_t vocabulary = uint64_t{INT32_MAX} + 1);

/// The members of an object. One that is null counts as absent.
class Parameters {
 public:
  /// `text` is the object as it was written, and `path` its own name; the request has none.
  Parameters(const OrderedJson& object, std::string_view text, std::string path);

  /// Null if it is absent.
  const OrderedJson* find(const std::string& name);
  const OrderedJson& required(const std::string& name);
  std::optional<bool> flag(const std::string& name);
  std::optional<std::string> text(const std::string& name);
  std::string required_text(const std::string& name);
  std::optional<int64_t> integer(const std::string& name, int64_t least, int64_t most);
  std::optional<double> number(const std::string& name, double least, double most);
  /// The objects in a list, of which an absent one has none.
  std::vector<Parameters> objects(const std::string& name);
  Parameters object(const std::string& name);
  std::optional<Parameters> object_if_given(const std::string& name);
  /// One of these words. Without `otherwise` it must be given.
  std::string one_of(const std::string& name, std::vector<std::string_view> words,
                     std::optional<std::string_view> otherwise = std::nullopt);
  /// The JSON of a member that must be given, or of the whole object, as it was written.
  std::string_view written(const std::string& name);
  std::string_view written() const { return text_; }

  /// Accepts these members, which change nothing in the answer.
  void pass_over(std::initializer_list<const char*> names);
  /// Refuses any value but `neutral`, which is JSON.
  void only(const std::string& name, std::string_view neutral);
  /// Refuses whatever has not been asked for.
  void refuse_the_rest() const;
  /// "'NAME' COMPLAINT"
  HttpError error(const std::string& name, const std::string& complaint) const;

 private:
  std::string path_of(const std::string& name) const;

  const OrderedJson& object_;
  std::string_view text_;
  std::string path_;
  std::set<std::string> asked_;
};

/// A request's JSON body, which must outlive its parameters.
class Body {
 public:
  explicit Body(Request& request);
  Body(const Body&) = delete;

  Parameters parameters() const { return {json_, text_, ""}; }

 private:
  std::string text_;
  OrderedJson json_;
};

}  // namespace snell::serve
