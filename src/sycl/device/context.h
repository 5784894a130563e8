// What a stream keeps besides its queue. Stream::backend points to one of these.
#pragma once

#include "common/backend.h"
#include "xpufuse/stream.h"
#include "xpufuse/sycl.h"

namespace xpufuse::xpu {

class OneDnn;

struct Context : Backend {
  Options options;
  int resident_groups;
  int cores;
  bool has_xmx;
  OneDnn* onednn;

  static const Context& of(const Stream& stream) {
    return static_cast<const Context&>(*stream.backend);
  }
};

inline constexpr int kGroupSize = 256;

// That of the kernels in this library, which the build chooses.
int sub_group_size();

}  // namespace xpufuse::xpu
