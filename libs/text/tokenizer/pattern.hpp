// The patterns of tokenizer.json.
//
// They are written for Oniguruma and run here on PCRE2. Where the two read a pattern differently it
// is translated, or refused.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace snell::text {

class Pattern {
 public:
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);

  /// Cuts `text` into matches, which may be empty, and the stretches between them, in order.
  using Visitor = std::function<void(std::string_view part, bool is_match)>;
  void partition(std::string_view text, const Visitor& visit) const;

 private:
  struct Compiled;
  Pattern(std::string_view source, const std::string& translated, unsigned options);

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace snell::text
