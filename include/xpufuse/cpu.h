// The CPU back end.
#pragma once

#include <array>
#include <new>
#include <string_view>
#include <vector>

#include "xpufuse/stream.h"

namespace xpufuse::cpu {

// The kernel builds that this processor can run, best first.
std::vector<std::string_view> instruction_sets();

// A stream on the named instruction set, or the best, with workspace from buffer_pool().
Stream make_stream(int threads, std::string_view instruction_set = {});

// Keeps freed memory mapped, on huge pages where the system allows, so that reusing it costs no
// page faults. It gives back what stays unused, from a thread of its own if need be. Safe to use
// from any thread, and across fork().
Allocator& buffer_pool();

struct PoolUsage {
  std::size_t in_use = 0;
  std::size_t reserved = 0;  // With the free pages that are kept.
};
PoolUsage pool_usage();

// What the pool throws when the system refuses it memory. The pool stays usable.
class OutOfMemory : public std::bad_alloc {
 public:
  OutOfMemory(std::size_t requested, const PoolUsage& usage);
  [[nodiscard]] const char* what() const noexcept override { return message_.data(); }

 private:
  std::array<char, 160> message_{};  // A string would need memory.
};

// Returns the pool's unused memory to the system.
void empty_pool();

// Times independent multiply-adds on all of the stream's threads, and returns fp32 FLOP/s.
double measure_fma_peak(const Stream& stream);

}  // namespace xpufuse::cpu
