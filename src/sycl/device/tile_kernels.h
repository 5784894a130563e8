// The kernels on matrix tiles register themselves here, once for each implementation of the tiles.
#pragma once

#include "common/backend.h"

namespace xpufuse::gpu {

namespace plain {
[[gnu::visibility("hidden")]] inline constinit Backend backend{.name = "plain tiles"};
}
namespace xmx8 {
[[gnu::visibility("hidden")]] inline constinit Backend backend{.name = "XMX, 8 lanes"};
}
namespace xmx16 {
[[gnu::visibility("hidden")]] inline constinit Backend backend{.name = "XMX, 16 lanes"};
}

}  // namespace xpufuse::gpu
