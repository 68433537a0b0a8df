#pragma once
// A rank's slice of a stored matrix, as a source for a back end. The checkpoint must outlive it.
#include "runtime/backend/matrix_source.h"
#include "runtime/model/stored_matrix.h"

namespace yoke {

// The slice keeps the matrix's format. FP8 and MXFP4 columns whose groups cannot be cut into multiples of 32 widen to
// float32 instead.
MatrixSource slice_matrix(const StoredMatrix& matrix, Range rows, Range columns);
// The whole matrix, widened if it is quantized.
MatrixSource dense_matrix(const StoredMatrix& matrix);
// FP8 from a dense matrix. A row's scale comes from all its columns, so the weights are the same at any rank count.
MatrixSource quantize_slice(const StoredMatrix& matrix, Range rows, Range columns);

// MatrixShape::group_size for columns from `first_column` on, in groups of `group_size`: 128 or a divisor of it.
int aligned_group_size(int group_size, int first_column);

}  // namespace yoke
