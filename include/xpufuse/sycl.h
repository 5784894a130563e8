// The Intel GPU back end. A queue is the address of a sycl::queue, so any compiler can include
// this.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "xpufuse/stream.h"

namespace xpufuse::xpu {

struct Options {
  bool deterministic = false;  // Forbids oneDNN to sum with atomics. Our own kernels never do.
  bool tf32 = false;           // Lets oneDNN round the operands of an fp32 product.
  bool blocking = false;       // Waits for each call, for memory that the queue does not order.
  // Lets our kernels use XMX. They have not run on it, so check their results, as Python's trials
  // do.
  bool xmx = false;
};

// The queue must be in order, and it and `workspace` must outlive the result and its copies. Calls
// on the stream throw std::runtime_error, naming the operator, when SYCL or oneDNN fails.
[[gnu::visibility("default")]] std::shared_ptr<Stream> make_stream(void* queue,
                                                                   Allocator& workspace,
                                                                   const Options& options = {});

// An in-order queue on SYCL's CPU device, which lasts as long as the process.
[[gnu::visibility("default")]] void* cpu_queue();

struct DeviceInfo {
  std::string name;
  std::uint64_t architecture = 0;  // SYCL's number for it.
};
[[gnu::visibility("default")]] DeviceInfo device_of(void* queue);

}  // namespace xpufuse::xpu
