#include "runtime/text/tokenizing/bpe.h"

#include <fmt/core.h>

#include <queue>
#include <tuple>

#include "runtime/base/error.h"
#include "runtime/text/utf8.h"

namespace yoke::tokenizing {
namespace {

std::uint64_t pair_key(std::uint32_t left, std::uint32_t right) { return std::uint64_t{left} << 32 | right; }

}  // namespace

void Bpe::reserve(std::size_t tokens, std::size_t merges) {
  vocabulary_.reserve(tokens);
  merges_.reserve(merges);
}

void Bpe::add_merge(std::string_view left, std::string_view right) {
  const auto id_of = [&](std::string_view spelling) {
    if (const auto id = find(spelling)) return *id;
    throw InputError(fmt::format("merge {} needs `{}`, which is not in the vocabulary", merge_count_, spelling));
  };
  merges_[pair_key(id_of(left), id_of(right))] = {merge_count_, id_of(std::string(left).append(right))};
  ++merge_count_;
}

std::optional<std::int32_t> Bpe::find(std::string_view spelling) const {
  const auto entry = vocabulary_.find(spelling);
  return entry == vocabulary_.end() ? std::nullopt : std::optional(entry->second);
}

const Bpe::Merge* Bpe::find_merge(std::int32_t left, std::int32_t right) const {
  const auto entry = merges_.find(pair_key(left, right));
  return entry == merges_.end() ? nullptr : &entry->second;
}

bool Bpe::append_byte_tokens(std::string_view character, std::vector<std::int32_t>& symbols) const {
  const std::size_t before = symbols.size();
  for (const unsigned char byte : character) {
    const auto id = find(fmt::format("<0x{:02X}>", byte));
    if (!id) {
      symbols.resize(before);
      return false;
    }
    symbols.push_back(*id);
  }
  return true;
}

std::vector<std::int32_t> Bpe::characters_of(std::string_view word) const {
  std::vector<std::int32_t> symbols;
  symbols.reserve(word.size());
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, utf8::first(word).size);
    word.remove_prefix(character.size());
    const auto id = find(character);
    if (id) symbols.push_back(*id);
    const bool known = id || (options_.byte_fallback && append_byte_tokens(character, symbols));
    if (!known && options_.unknown && !(after_unknown && options_.fuse_unknown)) symbols.push_back(*options_.unknown);
    after_unknown = !known;
  }
  return symbols;
}

void Bpe::encode(std::string_view word, std::vector<std::int32_t>& ids) const {
  if (const auto whole = options_.ignore_merges ? find(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  // The symbols form a linked list. A merge keeps the left one and marks the right one as gone.
  constexpr std::int32_t kGone = -1;
  std::vector<std::int32_t> symbols = characters_of(word);
  const auto count = static_cast<std::int32_t>(symbols.size());
  struct Link {
    std::int32_t previous, next;
  };
  std::vector<Link> links(count);
  for (std::int32_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};

  using Candidate = std::tuple<std::int32_t, std::int32_t, std::int32_t>;  // Rank, left symbol, result.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto merge_at = [&](std::int32_t left) {
    return left >= 0 && links[left].next < count ? find_merge(symbols[left], symbols[links[left].next]) : nullptr;
  };
  const auto consider = [&](std::int32_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left, merge->result);
  };
  for (std::int32_t i = 0; i < count; ++i) consider(i);

  while (!candidates.empty()) {
    const auto [rank, left, result] = candidates.top();
    candidates.pop();
    if (const Merge* merge = merge_at(left); merge == nullptr || merge->result != result) continue;
    const std::int32_t right = links[left].next;
    symbols[left] = result;
    symbols[right] = kGone;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    consider(links[left].previous);
    consider(left);
  }
  for (std::int32_t i = 0; i < count; i = links[i].next) ids.push_back(symbols[i]);
}

}  // namespace yoke::tokenizing
