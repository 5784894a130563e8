// A warpgroup's asynchronous product: 64 rows of fp16 in registers by a tile in shared memory.
#pragma once

#include <array>

#include "cuda/hopper.h"

namespace xpufuse::cuda {

// A thread's share of 64 rows by 16 of the summed dimension.
using Fragment = std::array<std::uint32_t, 4>;

// For rows of 128 swizzled bytes, in groups of eight that are `group_stride` bytes apart.
XPUFUSE_DEVICE std::uint64_t describe_tile(SharedAddress address, std::uint32_t group_stride) {
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62U;
  return kSwizzle128 | std::uint64_t{group_stride >> 4U} << 32U | (address & 0x3FFFFU) >> 4U;
}

// NOLINTBEGIN(misc-const-correctness): it does not see that these statements write.
// Keeps the compiler from moving a use of these registers across this point.
template <std::size_t kCount>
XPUFUSE_DEVICE void pin(std::array<float, kCount>& values) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

XPUFUSE_DEVICE void pin(Fragment& fragment) {
#pragma unroll
  for (std::uint32_t& word : fragment) asm volatile("" : "+r"(word)::"memory");
}
// NOLINTEND(misc-const-correctness)

XPUFUSE_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
XPUFUSE_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
XPUFUSE_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define XPUFUSE_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define XPUFUSE_SIXTEEN(i) \
  XPUFUSE_FOUR(i), XPUFUSE_FOUR((i) + 4), XPUFUSE_FOUR((i) + 8), XPUFUSE_FOUR((i) + 12)

template <bool kAccumulate, std::size_t kSums>
XPUFUSE_DEVICE void multiply(std::array<float, kSums>& d, const Fragment& a, std::uint64_t b) {
  if constexpr (kSums == 64) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
        "{%64, %65, %66, %67}, %68, %69, 1, 1, 0;"
        : XPUFUSE_SIXTEEN(0), XPUFUSE_SIXTEEN(16), XPUFUSE_SIXTEEN(32), XPUFUSE_SIXTEEN(48)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}));
  } else if constexpr (kSums == 48) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47},"
        "{%48, %49, %50, %51}, %52, %53, 1, 1, 0;"
        : XPUFUSE_SIXTEEN(0), XPUFUSE_SIXTEEN(16), XPUFUSE_SIXTEEN(32)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}));
  } else {
    static_assert(kSums == 32);
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
        "{%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
        : XPUFUSE_SIXTEEN(0), XPUFUSE_SIXTEEN(16)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}));
  }
}

#undef XPUFUSE_SIXTEEN
#undef XPUFUSE_FOUR

}  // namespace xpufuse::cuda
