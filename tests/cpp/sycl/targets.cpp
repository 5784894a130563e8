#include "device.h"
#include "target.h"

namespace xpufuse::test {

std::vector<Target> targets() {
  static DeviceAllocator allocator;
  static const auto stream = xpu::make_stream(&device_queue(), allocator);
  return {{"sycl", *stream, [](void* to, const void* from, std::size_t bytes) {
             device_queue().memcpy(to, from, bytes).wait_and_throw();
           }}};
}

}  // namespace xpufuse::test
