#include "readers.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <numeric>
#include <stdexcept>

#include "graph/base.hpp"
#include "models/config.hpp"
#include "snell/chat_template.hpp"
#include "snell/constraint.hpp"
#include "snell/gguf.hpp"
#include "snell/graph.hpp"
#include "snell/tokenizer.hpp"
#include "unicode.hpp"

namespace snell::fuzz {
namespace {

void require(bool holds, const std::string& promise) {
  if (!holds) throw std::logic_error("broken promise: " + promise);
}

void require_utf8(std::string_view text) {
  std::string bytes(text);
  require(text::take_text(bytes, /*at_end=*/true) == text, "text is UTF-8");
}

/// The name of a file that holds `bytes` until the next call.
std::string as_file(std::string_view bytes) {
  static const int file = memfd_create("input", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == ssize(bytes),
          "the input can be written");
  return fmt::format("/proc/self/fd/{}", file);
}

/// False if `action` refuses its input in the proper way: with an Error that says `where`.
bool accepts(const std::string& where, const auto& action) {
  try {
    action();
    return true;
  } catch (const InternalError&) {
    throw;
  } catch (const OutOfMemory&) {
    return false;
  } catch (const Error& error) {
    const std::string message = error.what();
    require(message.find(where) != message.npos, "the error names its source: " + message);
    return false;
  }
}

/// Sanitizers do not see the end of a mapped file, so the bytes are looked for in the input.
void use_tensors(const Checkpoint& checkpoint, const std::string& path, std::string_view input) {
  for (const std::string& name : checkpoint.names()) {
    accepts(path, [&] {
      const StoredTensor tensor = checkpoint.get(name);
      const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes.data()),
                                   tensor.bytes.size());
      require(input.find(bytes) != input.npos, "a tensor lies inside its file");
      const double needed = std::accumulate(tensor.shape.begin(), tensor.shape.end(),
                                            1.0 * size_of(tensor.dtype), std::multiplies());
      require(tensor.blocks != Quantization::None || !(needed > 0) || needed == bytes.size(),
              "a tensor has the bytes that its shape needs");
    });
  }
}

void use_tokenizer(const Tokenizer& tokenizer) {
  std::vector<int32_t> ids = tokenizer.encode_fitted(
      "<s> aab  ab's ba\r\n\n12345, É e\u0301 中😀▁ [MASK]\t</s> aaaaaaaaaaaaaaaaaaaa<t>b ");
  ids.resize(std::min<size_t>(ids.size(), 100));
  for (int32_t id = -1; id < 20; ++id) ids.push_back(id);
  ids.push_back(static_cast<int32_t>(tokenizer.size()) - 1);

  TextStream stream(tokenizer);
  std::string streamed;
  for (const int32_t id : ids) streamed += stream.push(id);
  require(streamed + stream.finish() == tokenizer.decode(ids), "a stream gives the decoded text");
  require_utf8(tokenizer.decode(ids, /*skip_special_tokens=*/false));
}

void use_template(const ChatTemplate& chat) {
  require_utf8(chat.render_json(R"({"s": "Héllo wörld", "d": {"z": 1.0, "a": [null, true]},
      "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
      "tools": [{"type": "function", "function": {"name": "f"}}]})"));
}

bool read_safetensors(std::string_view bytes) {
  const std::string path = as_file(bytes);
  return accepts(path, [&] { use_tensors(Checkpoint(path), path, bytes); });
}

bool read_gguf(std::string_view bytes) {
  const std::string path = as_file(bytes);
  return accepts(path, [&] {
    const Gguf gguf(path);
    use_tensors(gguf.tensors(), path, bytes);
    for (const std::string& key : gguf.keys()) {
      if (!accepts(path, [&] { gguf.reals(key); })) gguf.texts(key);
    }
    accepts(path, [&] {
      if (const auto chat = ChatTemplate::load(gguf)) use_template(*chat);
    });
    if (gguf.tensors().contains("token_embd.weight")) {
      models::read_config(gguf);
    } else {
      use_tokenizer(Tokenizer(gguf));
    }
  });
}

bool read_tokenizer(std::string_view bytes) {
  const std::string path = as_file(bytes);
  return accepts(path, [&] { use_tokenizer(Tokenizer(path)); });
}

bool read_jinja(std::string_view bytes) {
  return accepts("chat template", [&] { use_template(ChatTemplate(bytes)); });
}

/// A graph whose sizes are well formed whatever the bytes, which are only choices in the grammar.
/// Changes to text seldom get this far into the simplifier.
class ChosenGraph {
 public:
  explicit ChosenGraph(std::string_view choices) : choices_(choices) {
    for (const char* name : {"a", "b", "c"}) {
      const size_t least = choose(3);
      text +=
          fmt::format("symbol 1 {} {} {} 0\n", name, least, largest[choose(std::size(largest))]);
    }
    text += "node i64 2 ";
    add_size(1, 0);
    add_size(1, 0);
    text += "0 iota ";
    add_size(4, 2);
  }

  std::string text;

 private:
  static constexpr int64_t largest[] = {3, 100, int64_t{1} << 40, INT64_MAX};
  static constexpr int64_t numbers[] = {1, 0,  2,  3,       4,         6,
                                        8, -1, -2, 1 << 30, INT64_MAX, -INT64_MAX};

  size_t choose(size_t count) {
    return next_ < choices_.size() ? static_cast<uint8_t>(choices_[next_++]) % count : 0;
  }
  size_t add_number_and_count(size_t most) {
    const int64_t number = numbers[choose(std::size(numbers))];
    const size_t count = choose(most + 1);
    text += fmt::format("{} {} ", number, count);
    return count;
  }
  void add_size(int depth, size_t axes) {
    constexpr std::string_view kinds[] = {"symbol", "axis", "div", "mod", "min", "max"};
    for (size_t terms = add_number_and_count(3); terms > 0; --terms) {
      for (size_t factors = add_number_and_count(3); factors > 0; --factors) {
        const size_t kind = choose(depth > 0 ? std::size(kinds) : 2);
        if (kind == 1 && axes > 0) {
          text += fmt::format("axis {} ", choose(axes));
        } else if (kind < 2) {
          text += fmt::format("symbol {} ", choose(3));
        } else {
          text += fmt::format("{} ", kinds[kind]);
          add_size(depth - 1, axes);
          add_size(depth - 1, axes);
        }
      }
    }
  }

  std::string_view choices_;
  size_t next_ = 0;
};

/// Checksums would stop every mutation at the door. So an input that is not a whole file is a
/// description, then a NUL and the tensors' data, and is given the first line that fits it.
/// One that starts with "?" holds choices.
bool read_graph(std::string_view bytes) {
  std::string file =
      bytes.starts_with('?') ? ChosenGraph(bytes.substr(1)).text : std::string(bytes);
  if (!file.starts_with("snell")) {
    const std::string text = file.substr(0, file.find('\0'));
    file.erase(text.size(), 1);
    file.insert(0, fmt::format("snell graph 1 {} {}\n", text.size(), hex(hash_text(text))));
  }
  const std::string path = as_file(file);
  return accepts(path, [&] { Graph::load(path).str(); });
}

/// A schema if it starts with a brace, a grammar if it starts with "root", or else a regular
/// expression.
bool read_constraint(std::string_view bytes) {
  return accepts("the ", [&] {
    const Constraint constraint = bytes.starts_with('{')      ? Constraint::json_schema(bytes)
                                  : bytes.starts_with("root") ? Constraint::grammar(bytes)
                                                              : Constraint::regex(bytes);
    for (const char* text : {"", "ab1é", R"({"a": [1.5, "é\n"], "b": {}})"})
      constraint.matches(text);
    require(!constraint.matches("\xFF"), "a constraint allows only UTF-8");
  });
}

constexpr Reader all_readers[] = {
    {"safetensors", read_safetensors, safetensors_seeds},
    {"gguf", read_gguf, gguf_seeds},
    {"tokenizer", read_tokenizer, tokenizer_seeds},
    {"jinja", read_jinja, jinja_seeds},
    {"graph", read_graph, graph_seeds},
    {"constraint", read_constraint, constraint_seeds},
};

}  // namespace

std::span<const Reader> readers() { return all_readers; }

}  // namespace snell::fuzz
