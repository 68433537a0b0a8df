#pragma once
#include "kernels/cpu/linear.h"

namespace yoke::cpu {

// output[panel.columns] = the weights of one of the panel's outputs. So a tied head and table are stored once.
void embed_row(const DensePanel& panel, int row, float* output);

}  // namespace yoke::cpu
