#include "tokenizer/word_piece.hpp"

#include "unicode.hpp"

namespace snell::text {

void WordPiece::operator()(std::string_view word, std::vector<int32_t>& ids) const {
  if (count_characters(word) > max_characters) return ids.push_back(unknown);
  const size_t first = ids.size();
  while (!word.empty()) {
    const std::string_view start = ids.size() == first ? std::string_view() : prefix;
    const std::string spelled = std::string(start).append(word.substr(0, vocabulary.longest()));
    // A length that ends inside a character matches no token.
    size_t length = spelled.size();
    std::optional<int32_t> id;
    while (length > start.size() && !(id = vocabulary.id_of({spelled.data(), length}))) --length;
    if (!id) {
      ids.resize(first);
      return ids.push_back(unknown);
    }
    ids.push_back(*id);
    word.remove_prefix(length - start.size());
  }
}

}  // namespace snell::text
