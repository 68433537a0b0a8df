#pragma once
// Packs plain values into a message between ranks of the same build.
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "runtime/base/error.h"

namespace yoke {

using Bytes = std::vector<std::byte>;

class ByteWriter {
 public:
  template <class T>
  ByteWriter& value(const T& item) {
    return append(std::span(&item, 1));
  }

  // A vector or a string.
  template <class List>
  ByteWriter& list(const List& items) {
    return value(static_cast<std::uint32_t>(items.size())).append(std::span(items.data(), items.size()));
  }

  Bytes take() { return std::move(bytes_); }

 private:
  template <class T>
  ByteWriter& append(std::span<const T> items) {
    static_assert(std::is_trivially_copyable_v<T>);
    const std::size_t end = bytes_.size();
    bytes_.resize(end + items.size_bytes());
    if (!items.empty()) std::memcpy(&bytes_[end], items.data(), items.size_bytes());
    return *this;
  }

  Bytes bytes_;
};

class ByteReader {
 public:
  explicit ByteReader(std::span<const std::byte> bytes) : rest_(bytes) {}

  template <class T>
  T value() {
    T item;
    std::memcpy(&item, consume(sizeof(T)), sizeof(T));
    return item;
  }

  template <class List>
  List list() {
    const auto count = value<std::uint32_t>();
    const std::size_t size = count * sizeof(typename List::value_type);
    const std::byte* source = consume(size);
    List items(count, typename List::value_type{});
    if (count != 0) std::memcpy(items.data(), source, size);
    return items;
  }

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

 private:
  const std::byte* consume(std::size_t size) {
    if (size > rest_.size()) throw RunError("a message from another rank is cut short: do all ranks run one build?");
    const std::byte* start = rest_.data();
    rest_ = rest_.subspan(size);
    return start;
  }

  std::span<const std::byte> rest_;
};

}  // namespace yoke
