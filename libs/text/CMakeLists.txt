snell_library(text
  chat_template.cpp
  unicode.cpp
  jinja/evaluator.cpp
  jinja/expression_parser.cpp
  jinja/filters.cpp
  jinja/globals.cpp
  jinja/json.cpp
  jinja/lexer.cpp
  jinja/methods.cpp
  jinja/operators.cpp
  jinja/parser.cpp
  jinja/predicates.cpp
  jinja/printing.cpp
  jinja/value.cpp
  tokenizer/added_tokens.cpp
  tokenizer/bpe.cpp
  tokenizer/character_map.cpp
  tokenizer/folder_settings.cpp
  tokenizer/from_gguf.cpp
  tokenizer/from_json.cpp
  tokenizer/json_stages.cpp
  tokenizer/layout.cpp
  tokenizer/pattern.cpp
  tokenizer/recent_characters.cpp
  tokenizer/stages.cpp
  tokenizer/text_stream.cpp
  tokenizer/tokenizer.cpp
  tokenizer/unigram.cpp
  tokenizer/word_piece.cpp)
target_include_directories(snell_text PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(snell_text PRIVATE
  snell::formats $<BUILD_INTERFACE:snell_json> fmt::fmt OpenSSL::Crypto
  PkgConfig::pcre2 PkgConfig::utf8proc)
