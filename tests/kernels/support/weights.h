#pragma once
#include <string>
#include <vector>

#include "runtime/backend/matrix_source.h"
#include "tests/kernels/support/table.h"

namespace yoke::testing {

// How one part of a matrix is stored.
struct Storage {
  static constexpr int kWholeRow = -1;

  int group = 0;          // Int4's group size; 0 is dense.
  bool gathered = false;  // Columns are shuffled, with padding among them.
};

// Random weights whose products with unit inputs have unit deviation: as sources, and as the values that those mean.
struct Weights {
  Table values;
  std::vector<float> bias;
  std::vector<MatrixSource> parts;
  std::string description;
};

// Part i has part_rows[i] rows and uses storage[i % storage.size()].
Weights make_weights(Random& random, const std::vector<int>& part_rows, int columns,
                     const std::vector<Storage>& storage, bool bias);
Weights dense_weights(Table values);

}  // namespace yoke::testing
