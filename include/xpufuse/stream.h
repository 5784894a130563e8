// Where an operator runs, and where its temporary memory comes from.
#pragma once

#include <cstddef>

namespace xpufuse {

struct Backend;

// Supplies 64-byte aligned memory on the stream's device, or throws. A GPU back end releases memory
// while kernels that use it are still queued, so its allocator must be ordered by the stream.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;
};

struct Stream {
  const Backend* backend = nullptr;
  Allocator* workspace = nullptr;
  void* queue = nullptr;  // The GPU's stream or queue.
  int threads = 1;        // The CPU's.
  int device = 0;         // The GPU's index, where its stream does not tell.
  // Prefers the kernels on matrix tiles, which every GPU shares, to Hopper's own and to oneDNN's.
  bool portable = false;
};

// A back end's answer to "would you run this problem?".
struct Plan {
  const char* kernel = nullptr;     // Null when it cannot.
  const char* objection = nullptr;  // Why it cannot, or why the vendor's library would be faster.
};

}  // namespace xpufuse
