#include "kernels/cpu/embed.h"

#include "kernels/cpu/convert.h"

namespace yoke::cpu {

void embed_row(const DensePanel& panel, int row, float* output) {
  for (std::ptrdiff_t column = 0; column < panel.columns; ++column) {
    output[column] = load_element(panel.weights, panel.dtype, column * kPanelWidth + row);
  }
}

}  // namespace yoke::cpu
