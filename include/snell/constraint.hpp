// What an answer must look like: JSON of a schema, a regular expression, a grammar, or a
// combination of those. docs/constraints.md says what each may hold, and gives the limits.
//
//   const auto colour = snell::Constraint::json_schema(R"({"enum": ["red", "green"]})");
//   model.generate(prompt, {.constraint = colour});
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace snell {

namespace constraint {
class Grammar;
}

/// A set of texts. Immutable, cheap to copy, safe to use from several threads, and independent of
/// any tokenizer. Each maker throws Error, with the cause, for what is malformed, cannot be
/// enforced, is too large, or allows no text at all.
class Constraint {
 public:
  static Constraint json_object();
  /// There is no white space before or after the value.
  static Constraint json_schema(std::string_view schema);
  /// It must match the whole text.
  static Constraint regex(std::string_view pattern);
  /// In GBNF. It starts at the rule `root`.
  static Constraint grammar(std::string_view gbnf);
  /// Only here may a model write a special token, such as `</think>`, whose whole text is in
  /// `text`.
  static Constraint literal(std::string_view text);
  /// Any text, even an empty one, in which none of the markers occurs.
  static Constraint text_without(std::vector<std::string> markers);

  /// These three share their parts and do not copy them. The result may be ambiguous.
  static Constraint sequence(std::vector<Constraint> parts);
  static Constraint choice(std::vector<Constraint> options);
  static Constraint repeat(Constraint part, int64_t least, std::optional<int64_t> most);

  /// For a model that thinks between `open` and `close`: free thinking, and then `answer`. If the
  /// text of `prompt` ends with `open`, the thinking has begun. If it ends with `close`, there is
  /// none. Otherwise the model may choose. White space at the prompt's end does not count.
  static Constraint after_thinking(Constraint answer, std::string_view prompt,
                                   std::string_view open = "<think>",
                                   std::string_view close = "</think>");

  /// Whether a model could write `text` as its whole answer.
  bool matches(std::string_view text) const;

  /// For Snell's own libraries.
  const std::shared_ptr<const constraint::Grammar>& compiled() const { return compiled_; }

 private:
  explicit Constraint(std::shared_ptr<const constraint::Grammar> compiled)
      : compiled_(std::move(compiled)) {}

  std::shared_ptr<const constraint::Grammar> compiled_;
};

}  // namespace snell
