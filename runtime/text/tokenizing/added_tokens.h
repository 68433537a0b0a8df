#pragma once
#include <bitset>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/text/tokenizing/pre_tokenizers.h"

namespace yoke::tokenizing {

// Tokens that are cut out of the text before BPE sees it, leftmost and longest first.
class AddedTokens {
 public:
  struct Token {
    std::int32_t id;
    bool takes_spaces_before;
    bool takes_spaces_after;
  };

  void add(std::string_view content, Token token);

  // Appends the tokens to `ids`, and hands the text between them to `between`, in order.
  void split(Piece piece, std::vector<std::int32_t>& ids, const PieceSink& between) const;

 private:
  struct Match {
    const Token* token = nullptr;
    std::size_t size = 0;
  };
  [[nodiscard]] Match longest_at_start(std::string_view text) const;

  // A trie whose root is node 0.
  std::unordered_map<std::size_t, std::size_t> edges_;  // By 256 * node + byte.
  std::vector<std::optional<Token>> nodes_{std::nullopt};
  std::bitset<256> first_bytes_;
};

}  // namespace yoke::tokenizing
