// Reading a request's JSON, with errors that name the parameter.
#pragma once

#include <optional>
#include <set>

#include "formats/json.hpp"
#include "serve/http/http.hpp"

namespace snell::serve {

/// Throws HttpError if `text` is not JSON, or would take too much stack or time to parse. Members
/// keep their order, since a chat template prints a tool's schema as it was written.
OrderedJson parse_bounded(std::string_view text);

/// The members of an object. One that is null counts as absent.
class Parameters {
 public:
  /// `path` is the object's own name; the request has none.
  Parameters(const OrderedJson& object, std::string path);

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

  /// Refuses any value but `neutral`, which is JSON.
  void only(const std::string& name, std::string_view neutral);
  /// Refuses whatever has not been asked for.
  void refuse_the_rest() const;
  /// "'NAME' COMPLAINT"
  HttpError error(const std::string& name, const std::string& complaint) const;

 private:
  std::string path_of(const std::string& name) const;

  const OrderedJson& object_;
  std::string path_;
  std::set<std::string> asked_;
};

}  // namespace snell::serve
