#pragma once
#include "runtime/backend/cpu/matrix.h"
#include "runtime/comm/mesh.h"

namespace yoke::cpu {

// Collective. Places every rank's columns in `whole`, which may be `own` itself.
void join_columns(Group& ranks, Rows own, int rows, const Edges& edges, Rows whole);

}  // namespace yoke::cpu
