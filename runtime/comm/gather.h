#pragma once
// Collectives that give every rank what each rank holds, in rank order.
#include <span>
#include <type_traits>
#include <vector>

#include "runtime/comm/bytes.h"
#include "runtime/comm/mesh.h"

namespace yoke {

template <class Value>
std::vector<Value> gather_values(Group& group, const Value& mine) {
  static_assert(std::is_trivially_copyable_v<Value>);
  std::vector<Value> all(group.size());
  group.all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

// The messages may differ in length.
std::vector<Bytes> gather_bytes(Group& group, Bytes mine);

}  // namespace yoke
