// All that the back end sees of libxpufuse_onednn.so, the only library that links to oneDNN.
#pragma once

#include <memory>

#include "sycl/gemm/product.h"
#include "xpufuse/sycl.h"

namespace xpufuse::xpu {

// oneDNN's primitives on one queue.
class Primitives {
 public:
  virtual ~Primitives() = default;
  // Queues a product of aligned tensors. Returns whether it applied the activation and residual.
  virtual bool run(const Stream& stream, const Product& product) = 0;
};

// Throws std::runtime_error if oneDNN cannot use the queue's device.
extern "C" [[gnu::visibility("default")]] void xpufuse_make_primitives(
    void* queue, const Options& options, std::unique_ptr<Primitives>& made);

}  // namespace xpufuse::xpu
