#pragma once
// Safetensors files of random bytes, for tests to damage or read back.
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "runtime/model/config.h"

namespace yoke::testing {

struct FakeTensor {
  std::string type;
  std::vector<int> shape;
  std::string bytes;

  template <class T>
  [[nodiscard]] T get(std::size_t index) const {
    T value{};
    std::memcpy(&value, &bytes.at(index * sizeof(T)), sizeof(T));
    return value;
  }

  template <class T>
  void set(std::size_t index, T value) {
    std::memcpy(&bytes.at(index * sizeof(T)), &value, sizeof(T));
  }
};

using FakeTensors = std::map<std::string, FakeTensor>;

// Random integers, or random floats that are finite.
FakeTensor fake_tensor(const std::string& type, const std::vector<int>& shape, std::uint64_t seed = 0);
// All that `config` calls for. Under act-order, the groups are shuffled.
FakeTensors fake_tensors(const ModelConfig& config);

std::string safetensors_file(const std::string& header, const std::string& data);
std::string safetensors_file(const FakeTensors& tensors);

}  // namespace yoke::testing
