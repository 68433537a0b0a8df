#pragma once
// Counts who holds each page of the KV cache, and remembers the contents of full pages for later prompts.
#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/step.h"

namespace yoke {

// Names a run of full pages from a sequence's start. 0 is the empty run. A name is never used twice, and tokens are
// compared rather than hashed, so a hit is always right.
using PrefixId = std::uint64_t;

class PagePool {
 public:
  using PageTokens = std::span<const std::int32_t, kPageTokens>;

  struct CachedPage {
    std::int32_t page;
    PrefixId prefix;  // Up to and including this page.
  };

  explicit PagePool(int pages);

  // Pages that no sequence holds, whether remembered or not.
  [[nodiscard]] int available() const { return static_cast<int>(blank_.size() + evictable_.size()); }
  [[nodiscard]] int used() const { return static_cast<int>(pages_.size()) - available(); }
  [[nodiscard]] bool is_held(std::int32_t page) const { return pages_[page].holders > 0; }

  // Needs available() > 0. Takes a blank page, or else the one that has been unused the longest.
  std::int32_t allocate();
  // Takes one more hold on a page from find().
  void share(std::int32_t page);
  void release(std::span<const std::int32_t> pages);

  [[nodiscard]] std::optional<CachedPage> find(PrefixId before, PageTokens tokens) const;
  // Records that a held page has `tokens`, after the run `before`. Returns the longer run.
  PrefixId remember(std::int32_t page, PrefixId before, PageTokens tokens);

 private:
  struct Key {
    Key(PrefixId run_before, PageTokens page_tokens);
    bool operator==(const Key&) const = default;

    PrefixId before;
    std::array<std::int32_t, kPageTokens> tokens{};
  };

  struct KeyHash {
    std::size_t operator()(const Key& key) const;
  };

  struct Page {
    int holders = 0;
    std::optional<Key> key;
    std::list<std::int32_t>::iterator place;  // In evictable_, while it has a key and no holder.
  };

  std::vector<Page> pages_;
  std::vector<std::int32_t> blank_;
  std::list<std::int32_t> evictable_;
  std::unordered_map<Key, CachedPage, KeyHash> cache_;
  PrefixId last_prefix_ = 0;
};

}  // namespace yoke
