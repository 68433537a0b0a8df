#include "runtime/engine/page_pool.h"

#include <algorithm>
#include <numeric>

#include "kernels/noise.h"

namespace yoke {

PagePool::Key::Key(PrefixId run_before, PageTokens page_tokens) : before(run_before) {
  std::ranges::copy(page_tokens, tokens.begin());
}

std::size_t PagePool::KeyHash::operator()(const Key& key) const {
  std::uint64_t hash = mix_bits(key.before);
  for (const std::int32_t token : key.tokens) hash = random_bits(hash, token);
  return hash;
}

PagePool::PagePool(int pages) : pages_(pages), blank_(pages) { std::iota(blank_.rbegin(), blank_.rend(), 0); }

std::int32_t PagePool::allocate() {
  if (blank_.empty()) {
    std::optional<Key>& key = pages_[evictable_.front()].key;
    cache_.erase(*key);
    key.reset();
    blank_.push_back(evictable_.front());
    evictable_.pop_front();
  }
  const std::int32_t page = blank_.back();
  blank_.pop_back();
  pages_[page].holders = 1;
  return page;
}

void PagePool::share(std::int32_t page) {
  if (pages_[page].holders++ == 0) evictable_.erase(pages_[page].place);
}

void PagePool::release(std::span<const std::int32_t> pages) {
  // Last first: a page is of no use once one before it is evicted.
  for (auto id = pages.rbegin(); id != pages.rend(); ++id) {
    Page& page = pages_[*id];
    if (--page.holders > 0) continue;
    if (page.key) {
      page.place = evictable_.insert(evictable_.end(), *id);
    } else {
      blank_.push_back(*id);
    }
  }
}

std::optional<PagePool::CachedPage> PagePool::find(PrefixId before, PageTokens tokens) const {
  const auto found = cache_.find({before, tokens});
  if (found == cache_.end()) return std::nullopt;
  return found->second;
}

PrefixId PagePool::remember(std::int32_t page, PrefixId before, PageTokens tokens) {
  const auto [entry, is_new] = cache_.try_emplace({before, tokens}, CachedPage{page, ++last_prefix_});
  if (is_new) pages_[page].key = entry->first;
  return entry->second.prefix;
}

}  // namespace yoke
