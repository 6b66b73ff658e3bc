#include "tokenizer/pattern.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/core.h>
#include <pcre2.h>

#include <algorithm>
#include <snell/error.hpp>

#include "tokenizer/recent_characters.hpp"
#include "unicode.hpp"

namespace snell::text {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR bytes(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string describe(int error) {
  PCRE2_UCHAR message[200];
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<char*>(message);
}

Owned<pcre2_code> compile(const std::string& source, unsigned options, int& error) {
  const Owned<pcre2_compile_context> context(pcre2_compile_context_create(nullptr),
                                             pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  PCRE2_SIZE offset;
  return {pcre2_compile(bytes(source), source.size(), options | PCRE2_UTF, &error, &offset,
                        context.get()),
          pcre2_code_free};
}

/// Rewrites an Oniguruma pattern for PCRE2.
class Translator {
 public:
  explicit Translator(std::string_view source) : source_(source), rest_(source) {}

  std::string translate() {
    std::string result;
    while (!rest_.empty()) {
      if (rest_[0] == '\\') {
        result += escape();
      } else {
        result += class_depth_ > 0 ? inside_class() : outside_class();
      }
    }
    return result;
  }

 private:
  [[noreturn]] void refuse(std::string_view construct) const {
    throw Error(fmt::format("'{}' in the regex '{}' is not supported", construct, source_));
  }

  void refuse_any_of(std::initializer_list<std::string_view> constructs) const {
    for (std::string_view construct : constructs) {
      if (rest_.starts_with(construct)) refuse(construct);
    }
  }

  std::string take(size_t count) {
    std::string taken(rest_.substr(0, count));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string outside_class() {
    refuse_any_of({"(?m", "(?im", "(*", "}+", "{,"});
    if (rest_[0] == '[') ++class_depth_;
    return take(1);
  }

  /// A nested class is a union, so its brackets can go.
  std::string inside_class() {
    refuse_any_of({"&&", "[^", "[:"});
    const std::string character = take(1);
    if (character == "[") {
      ++class_depth_;
      return "";
    }
    if (character == "]" && --class_depth_ > 0) return "";
    return character;
  }

  std::string escape() {
    refuse_any_of({"\\h", "\\H", "\\Q", "\\K", "\\C"});
    if (rest_.starts_with("\\p{") || rest_.starts_with("\\P{")) return property();

    static const std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    const std::string boundary = fmt::format("(?<=[{0}])(?![{0}])|(?<![{0}])(?=[{0}])", word);
    const std::string escape = take(2);
    if (escape == "\\s") return "\\p{White_Space}";  // PCRE2's \s has U+180E too
    if (escape == "\\S") return "\\P{White_Space}";
    if (escape == "\\v") return "\\x0B";
    if (escape == "\\u") return "\\x{" + take(4) + "}";
    if (escape == "\\x" && rest_.starts_with('{')) return escape + take(rest_.find('}') + 1);
    if (class_depth_ > 0) {
      if (escape == "\\W") refuse("[\\W]");
      return escape == "\\w" ? word : escape;
    }
    if (escape == "\\w") return "[" + word + "]";
    if (escape == "\\W") return "[^" + word + "]";
    if (escape == "\\b") return "(?:" + boundary + ")";
    if (escape == "\\B") return "(?!" + boundary + ")";
    return escape;
  }

  /// To PCRE2 a script's bare name also covers the punctuation that is used with the script.
  std::string property() {
    const std::string opening = take(3);
    const std::string name = take(rest_.find('}') + 1);
    const std::string as_script = opening + "sc:" + name;
    int error;
    return compile(as_script, 0, error) ? as_script : opening + name;
  }

  std::string_view source_;
  std::string_view rest_;
  int class_depth_ = 0;
};

}  // namespace

struct Pattern::Compiled {
  std::string source;
  Owned<pcre2_code> code;
  bool is_literal;
};

Pattern::Pattern(std::string_view source, const std::string& translated, unsigned options) {
  int error;
  auto code = compile(translated, options, error);
  if (!code) throw Error(fmt::format("cannot compile the regex '{}': {}", source, describe(error)));
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // if this fails, PCRE2 interprets
  compiled_ = std::make_shared<Compiled>(
      Compiled{std::string(source), std::move(code), (options & PCRE2_LITERAL) != 0});
}

Pattern Pattern::regex(std::string_view source) {
  return {source, Translator(source).translate(), PCRE2_UCP | PCRE2_MULTILINE};
}

Pattern Pattern::literal(std::string_view text) { return {text, std::string(text), PCRE2_LITERAL}; }

void Pattern::partition(std::string_view text, const Visitor& visit) const {
  if (text.empty()) return;
  const auto disguised = compiled_->is_literal ? std::nullopt : disguise_recent_characters(text);
  const std::string_view subject = disguised ? *disguised : text;

  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const Owned<pcre2_match_context> context(pcre2_match_context_create(nullptr),
                                           pcre2_match_context_free);
  // Stepping back once over a long run is linear, and must not count as a runaway pattern.
  pcre2_set_match_limit(context.get(), std::min<size_t>(10'000'000 + 16 * text.size(), UINT32_MAX));
  const auto search = [&](size_t from, unsigned options) {
    return pcre2_match(compiled_->code.get(), bytes(subject), subject.size(), from,
                       options | PCRE2_NO_UTF_CHECK, match.get(), context.get());
  };

  size_t done = 0;
  bool has_matched = false;
  for (size_t from = 0; from <= text.size();) {
    int status = search(from, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(from, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) {
      throw Error(fmt::format("the regex '{}' failed: {}", compiled_->source, describe(status)));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    const size_t start = bounds[0];
    const size_t end = bounds[1];
    if (has_matched && end == done) {  // an empty match right after a match does not count
      if (from == text.size()) break;
      next_character(text, from);
      continue;
    }
    if (start > done) visit(text.substr(done, start - done), false);
    visit(text.substr(start, end - start), true);
    from = done = end;
    has_matched = true;
  }
  if (done < text.size()) visit(text.substr(done), false);
}

}  // namespace snell::text
