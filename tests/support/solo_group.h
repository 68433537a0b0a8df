#pragma once
#include "runtime/comm/solo_group.h"

namespace yoke::testing {

using yoke::SoloGroup;

}  // namespace yoke::testing
