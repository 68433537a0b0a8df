#pragma once
#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/step.h"
#include "runtime/engine/request.h"

namespace yoke {

// One sequence's penalties and logit biases, kept up to date as the edits that a step needs.
class Penalties {
 public:
  Penalties(const SamplingOptions& sampling, std::span<const std::int32_t> prompt);

  // Whether a token must be known before the next can be drawn.
  [[nodiscard]] bool depend_on_output() const { return repetition_ != 1 || presence_ != 0 || frequency_ != 0; }
  [[nodiscard]] const std::vector<LogitEdit>& edits() const { return edits_; }
  void count_output(std::int32_t token);

 private:
  struct Entry {
    std::size_t edit;
    float user_bias = 0;
    int outputs = 0;
  };

  Entry& entry(std::int32_t token);

  float repetition_;
  float presence_;
  float frequency_;
  std::vector<LogitEdit> edits_;
  std::unordered_map<std::int32_t, Entry> entries_;
};

}  // namespace yoke
