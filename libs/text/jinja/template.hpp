// The Jinja language, as transformers sets it up for chat templates.
//
// The source goes through the lexer and the parser once; the evaluator then walks the tree for each
// rendering. Templates come from strangers, so they can reach nothing but their variables, and
// their depth, work and output are bounded. Every Error starts with the line at fault.
#pragma once

#include <deque>

#include "jinja/syntax.hpp"

namespace snell::jinja {

class Template {
 public:
  explicit Template(std::string_view source);
  Template(const Template&) = delete;
  Template& operator=(const Template&) = delete;

  std::string render(const Dict& variables) const;

 private:
  std::deque<Node> nodes_;
  Body body_;
};

}  // namespace snell::jinja
