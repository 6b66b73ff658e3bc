// Small sound inputs that between them use most of what each reader knows.
#include <fmt/core.h>

#include <array>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "formats/gguf_writer.hpp"
#include "readers.hpp"

namespace snell::fuzz {
namespace {

using nlohmann::json;

void add_texts(GgufWriter& file, const std::string& key, const std::vector<std::string>& texts) {
  std::string bytes;
  for (const std::string& text : texts) bytes += raw_text(text);
  file.list_key("tokenizer.ggml." + key, GgufWriter::text, texts.size(), bytes);
}

GgufWriter gguf_with_tokens(const std::string& model) {
  GgufWriter file;
  file.key("tokenizer.ggml.model", GgufWriter::text, raw_text(model))
      .key("tokenizer.ggml.bos_token_id", GgufWriter::u32, raw(1))
      .key("tokenizer.ggml.eos_token_id", GgufWriter::u32, raw(2))
      .key("tokenizer.ggml.add_eos_token", GgufWriter::boolean, raw(true))
      .list_key("tokenizer.ggml.token_type", GgufWriter::i32, 9,
                raw(std::array{2, 3, 3, 1, 1, 1, 1, 6, 4}));
  add_texts(file, "tokens", {"<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "<0x0A>", "<t>"});
  return file;
}

GgufWriter gguf_with_model(const std::string& architecture,
                           std::map<std::string, uint32_t> numbers) {
  numbers.insert({{"embedding_length", 8},
                  {"feed_forward_length", 8},
                  {"block_count", 2},
                  {"context_length", 64},
                  {"attention.head_count", 2},
                  {"attention.head_count_kv", 1},
                  {"attention.key_length", 4},
                  {"attention.layer_norm_rms_epsilon", 1}});
  GgufWriter file;
  file.key("general.architecture", GgufWriter::text, raw_text(architecture))
      .key("tokenizer.ggml.eos_token_id", GgufWriter::u32, raw(0))
      .tensor("token_embd.weight", {8, 1}, GgufWriter::f32_tensor, std::string(32, 'x'));
  for (const auto& [key, number] : numbers) {
    file.key(architecture + "." + key, GgufWriter::u32, raw(number));
  }
  return file;
}

}  // namespace

std::string read_test_file(const std::string& name) {
  std::ifstream file(SNELL_TESTS "/" + name, std::ios::binary);
  return (std::stringstream() << file.rdbuf()).str();
}

std::vector<std::string> safetensors_seeds() {
  const auto file = [](const std::string& header, size_t bytes) {
    return raw_text(header) + std::string(bytes, 'x');
  };
  return {
      file(R"({"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},"__metadata__":{"k":"v"},)"
           R"("b":{"dtype":"BF16","shape":[],"data_offsets":[24,26]}})",
           26),
      file(R"({"a":{"dtype":"F4","shape":[1,4],"data_offsets":[0,2]},)"
           R"("b":{"dtype":"C64","shape":[0,99999999999],"data_offsets":[2,2]}}  )",
           2),
  };
}

std::vector<std::string> gguf_seeds() {
  GgufWriter scored = gguf_with_tokens("llama");
  scored.key("general.architecture", GgufWriter::text, raw_text("phi3"))
      .key("general.alignment", GgufWriter::u32, raw(32))
      .key("split.count", GgufWriter::u16, raw<uint16_t>(1))
      .list_key("tokenizer.ggml.scores", GgufWriter::f32, 9, raw(std::array<float, 9>{}))
      .tensor("a", {2, 3}, GgufWriter::f32_tensor, std::string(24, 'x'))
      .tensor("b", {32, 1}, GgufWriter::q8_0_tensor, std::string(34, 'y'));
  GgufWriter merged = gguf_with_tokens("gpt2");
  merged.key("tokenizer.ggml.pre", GgufWriter::text, raw_text("smollm"))
      .key("tokenizer.chat_template", GgufWriter::text, raw_text("{{ bos_token }}"));
  add_texts(merged, "merges", {"a b"});
  return {
      scored.str(),
      merged.str(),
      gguf_with_model("llama", {{"rope.freq_base", 100}, {"rope.dimension_count", 4}})
          .tensor("rope_freqs.weight", {2}, GgufWriter::f32_tensor, raw(std::array{1.0F, 2.0F}))
          .str(),
      gguf_with_model("qwen2",
                      {{"rope.scaling.factor", 4}, {"rope.scaling.original_context_length", 16}})
          .key("qwen2.rope.scaling.type", GgufWriter::text, raw_text("yarn"))
          .str(),
      gguf_with_model("gemma3",
                      {{"attention.sliding_window", 4}, {"attention.sliding_window_pattern", 2}})
          .str(),
      gguf_with_model(
          "qwen3moe",
          {{"expert_count", 4}, {"expert_used_count", 2}, {"expert_feed_forward_length", 8}})
          .str(),
  };
}

std::vector<std::string> tokenizer_seeds() {
  const json small = json::parse(R"({
      "added_tokens": [{"content": "<s>", "special": true}], "decoder": {"type": "ByteLevel"},
      "model": {"type": "BPE", "vocab": {"</s>": 0, "a": 1, "b": 2, "ab": 3, "aa": 4, "<0x0A>": 5},
                "merges": [["a", "b"], "a a"]}})");
  json variants = json::parse(read_test_file("text/data/tokenizer_cases.json"))["variants"];
  variants.push_back(json::parse(R"({"model": {"byte_fallback": true}, "settings": {
      "normalizer": {"type": "Prepend", "prepend": "▁"},
      "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
      "decoder": {"type": "Sequence", "decoders": [
          {"type": "Metaspace", "replacement": "b"}, {"type": "ByteFallback"}, {"type": "Fuse"},
          {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}}})"));
  variants.push_back(json::parse(R"({"model": {"type": "WordPiece", "unk_token": "</s>",
      "continuing_subword_prefix": "a", "max_input_chars_per_word": 9}, "settings": {
      "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
                     "lowercase": true},
      "pre_tokenizer": {"type": "BertPreTokenizer"}, "truncation": {"max_length": 9},
      "padding": {"strategy": {"Fixed": 12}, "pad_id": 0, "pad_to_multiple_of": 8},
      "decoder": {"type": "WordPiece", "prefix": "a", "cleanup": true}}})"));
  std::vector<std::string> seeds;
  for (const json& variant : variants) {
    json file = small;
    file.update(variant["settings"]);
    file["model"].update(variant["model"]);
    seeds.push_back(file.dump());
  }
  return seeds;
}

std::vector<std::string> jinja_seeds() {
  const json cases = json::parse(read_test_file("text/data/template_cases.json"));
  std::vector<std::string> seeds = {read_test_file("text/data/headers.jinja")};
  for (const json& snippet : cases["snippets"]) {
    if (!snippet["text"].is_null()) seeds.push_back(snippet["source"]);
  }
  return seeds;
}

std::vector<std::string> graph_seeds() {
  const std::string whole = read_test_file("graph_file/data/version-1.snell");
  std::string bare = whole.substr(whole.find('\n') + 1);
  bare.insert(std::stoul(whole.substr(std::string_view("snell graph 1 ").size())), 1, '\0');

  // Two axes, of a + 1 and b + 1, and (i0 + 1) / (i1 + 1) with each function in place of the /.
  std::vector<std::string> seeds = {whole, bare};
  for (const char* function : {"2", "3", "4", "5"}) {
    seeds.push_back(fmt::format("?011121010100010101{}{}010110010111", "0101", function));
  }
  return seeds;
}

std::vector<std::string> constraint_seeds() {
  return {
      R"({"properties": {"a": {"prefixItems": [{"minimum": -1, "multipleOf": 0.5}], "maxItems": 2},
        "b": {"$ref": "#"}}, "required": ["a"], "type": ["object", "null"]})",
      R"({"oneOf": [{"enum": [1, {"a": []}]}, {"type": "string", "pattern": "^a|b$", "maxLength": 3}]})",
      R"({"type": "object", "patternProperties": {"^a": false}, "propertyNames": {"minLength": 1},
        "allOf": [{"additionalProperties": {"const": 2}, "maxProperties": 2}]})",
      R"x(^(?!b)(?:a|[b-d\d]){1,3}?(?=.$)\u00e9*)x",
      R"x(root ::= root "b" | ("a" x?){1,2} # a comment
        x ::= [^"\x00-\x1F]* . | "(" root ")")x"};
}

}  // namespace snell::fuzz
