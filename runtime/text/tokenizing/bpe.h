#pragma once
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace yoke::tokenizing {

// Byte-pair encoding of single words.
class Bpe {
 public:
  struct Options {
    std::optional<std::int32_t> unknown;  // Stands in for a character outside the vocabulary, which is else dropped.
    bool fuse_unknown = false;
    bool byte_fallback = false;  // Such a character is first tried as tokens like <0xE2>.
    bool ignore_merges = false;  // A word that is itself a token is taken whole.
  };

  void reserve(std::size_t tokens, std::size_t merges);
  void add_token(const std::string& spelling, std::int32_t id) { vocabulary_[spelling] = id; }
  // After the tokens, most urgent first.
  void add_merge(std::string_view left, std::string_view right);
  void set_options(const Options& options) { options_ = options; }

  [[nodiscard]] std::optional<std::int32_t> find(std::string_view spelling) const;

  // Appends to `ids`, in O(n log n).
  void encode(std::string_view word, std::vector<std::int32_t>& ids) const;

 private:
  struct Merge {
    std::int32_t rank;
    std::int32_t result;
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  [[nodiscard]] std::vector<std::int32_t> characters_of(std::string_view word) const;
  bool append_byte_tokens(std::string_view character, std::vector<std::int32_t>& symbols) const;
  [[nodiscard]] const Merge* find_merge(std::int32_t left, std::int32_t right) const;

  Options options_;
  std::unordered_map<std::string, std::int32_t, Hash, std::equal_to<>> vocabulary_;
  std::unordered_map<std::uint64_t, Merge> merges_;
  std::int32_t merge_count_ = 0;
};

}  // namespace yoke::tokenizing
