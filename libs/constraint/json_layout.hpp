// The punctuation and white space of JSON's arrays and objects, as nodes of a grammar.
//
// After a bracket or a comma, and before a closing bracket, there may be one space, or one line
// break and an indent. That takes the usual layouts, and gives a model no way to loop.
#pragma once

#include "grammar.hpp"

namespace snell::constraint {

class JsonLayout {
 public:
  struct Element {
    const Node* node;
    bool is_required;
  };

  explicit JsonLayout(Grammar& grammar);

  const Node* quoted(const Node* content) { return grammar_.sequence({quote_, content, quote_}); }
  const Node* member(const Node* name, const Node* value) {
    return grammar_.sequence({name, colon_, value});
  }
  /// From `least` to `most` items: those of `first` in order, and then any number of `later`.
  const Node* array(const std::vector<const Node*>& first, const Node* later, int64_t least,
                    int64_t most);
  /// The members in their order, and then at most `most_others` of `other`.
  const Node* object(const std::vector<Element>& members, const Node* other, int64_t most_others,
                     bool may_be_empty);

 private:
  const Node* after_comma(const Node* node) { return grammar_.sequence({comma_, node}); }
  const Node* enclosed(const char* open, const Node* elements, bool may_be_empty,
                       const char* close);

  Grammar& grammar_;
  const Node* space_;
  const Node* comma_;
  const Node* colon_;
  const Node* quote_;
};

}  // namespace snell::constraint
