// Tokens that are found in the text as they stand, before it is cut into words.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace snell::text {

struct AddedToken {
  int32_t id;
  bool single_word;  // not found where it touches a word
  bool lstrip;       // takes the white space before it
  bool rstrip;       // and after it
};

class AddedTokens {
 public:
  void add(std::string_view content, AddedToken token);

  /// Appends the id of each token in `text` (leftmost first, then longest), and calls
  /// `encode_between` for each stretch of other text, all in order.
  void encode(std::string_view text, std::vector<int32_t>& ids,
              const std::function<void(std::string_view)>& encode_between) const;

 private:
  struct Match {
    const AddedToken* token = nullptr;
    size_t length = 0;
  };
  Match longest_at_start(std::string_view text) const;

  std::map<std::string, AddedToken, std::less<>> tokens_;
  std::bitset<256> first_bytes_;
};

}  // namespace snell::text
