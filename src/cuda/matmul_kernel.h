// A persistent kernel of three warpgroups. One feeds a ring of stages in shared memory. The other
// two each take half of a tile, and take turns on the tensor cores: while one multiplies, the other
// adds up its last block and splits its next.
#pragma once

#include "cuda/matmul.h"
#include "cuda/matmul_output.h"
#include "cuda/matmul_tiling.h"
#include "cuda/wgmma.h"

namespace xpufuse::cuda {

inline constexpr int kWarpgroup = 128;
inline constexpr int kMatmulThreads = 3 * kWarpgroup;

struct Task {
  int raw_tile, split_tile, slice, first_block, end_block;
};

struct Matmul {
  Boxes raw;
  SplitMatrix split;
  Output output;
  Index slice_stride;
  int tasks, slice_blocks, raw_tiles, split_tiles;

  // Tasks that run together cover a band of tiles about as wide as high, which reads least.
  [[nodiscard]] XPUFUSE_DEVICE Task task(int index) const {
    constexpr int kBand = 12;
    const int slice = index / (raw_tiles * split_tiles);
    const int tile = index - slice * raw_tiles * split_tiles;
    const int band = tile / (raw_tiles * kBand);
    const int within = tile - band * raw_tiles * kBand;
    const int width = min(kBand, split_tiles - band * kBand);
    return {within / width, band * kBand + within % width, slice, slice * slice_blocks,
            min((slice + 1) * slice_blocks, split.blocks)};
  }
};

// A stage is four boxes of the raw operand, a tile of the split one, and that tile's units.
template <int kColumns>
struct Ring {
  static constexpr int kStages = kColumns > 96 ? 3 : 4;
  static constexpr int kSplitBytes = kColumns * SplitMatrix::kRowBytes;
  static constexpr int kUnitBytes = kColumns * sizeof(float);
  static constexpr int kTileBytes = 4 * kBoxBytes + kSplitBytes;
  static constexpr int kSwizzlePeriod = 1024;
  static constexpr int kSharedBytes = kStages * (kTileBytes + kUnitBytes + 16) + kSwizzlePeriod;
  static_assert(kTileBytes % kSwizzlePeriod == 0 && kSharedBytes <= 227 * 1024);
  static_assert(kTileRows == 2 * kBlock && kBlock == 2 * kChunk);

  SharedAddress base;
  int stage = 0;
  std::uint32_t parity = 0;

  XPUFUSE_DEVICE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1U;
  }
  [[nodiscard]] XPUFUSE_DEVICE SharedAddress box(int index) const {
    return base + stage * kTileBytes + index * kBoxBytes;
  }
  [[nodiscard]] XPUFUSE_DEVICE SharedAddress split() const { return box(4); }
  [[nodiscard]] XPUFUSE_DEVICE SharedAddress units() const {
    return base + kStages * kTileBytes + stage * kUnitBytes;
  }
  [[nodiscard]] XPUFUSE_DEVICE Barrier filled() const {
    return {base + kStages * (kTileBytes + kUnitBytes) + stage * 16};
  }
  [[nodiscard]] XPUFUSE_DEVICE Barrier emptied() const { return {filled().address + 8}; }
};

// One thread of each warp loads one box, so that their index arithmetic runs side by side.
template <bool kSumsLines, int kColumns>
XPUFUSE_DEVICE void produce(const Matmul& matmul, Ring<kColumns> ring, int box) {
  constexpr int kSplitBytes = Ring<kColumns>::kSplitBytes;
  constexpr int kUnitBytes = Ring<kColumns>::kUnitBytes;
  const int bytes = kBoxBytes + (box == 0 ? kSplitBytes : 0) + (box == 1 ? kUnitBytes : 0);
  for (int index = blockIdx.x; index < matmul.tasks; index += gridDim.x) {
    const Task task = matmul.task(index);
    for (int block = task.first_block; block < task.end_block; ++block, ring.advance()) {
      ring.emptied().wait(ring.parity ^ 1U);
      const Barrier filled = ring.filled();
      filled.arrive_expecting(bytes);
      const int line = kSumsLines ? block * kBlock : task.raw_tile * kTileRows + box / 2 * kBlock;
      const int chunk = kSumsLines ? task.raw_tile * 4 + box : block * 2 + box % 2;
      matmul.raw.load(ring.box(box), line, chunk, filled);

      const Index row = matmul.split.line(block, task.split_tile * kColumns);
      if (box == 0) {
        copy_bytes(ring.split(), matmul.split.parts + row * SplitMatrix::kRowBytes, kSplitBytes,
                   filled);
      }
      if (box == 1) copy_bytes(ring.units(), matmul.split.units + row, kUnitBytes, filled);
    }
  }
}

// A thread's place in wgmma's layout. It holds two rows, and two of every eight of their values.
// wgmma's rows r and r + 8 stand for neighbours, so that they load and store as a pair.
struct Place {
  int row, pair;
};

using RawValues = std::array<std::array<float, kBlock / 4>, 2>;

// With kSumsLines a box's lines run along the sum. Neither case has a bank conflict.
template <bool kSumsLines>
XPUFUSE_DEVICE RawValues load_raw(SharedAddress boxes, Place place) {
  RawValues values;
#pragma unroll
  for (int each = 0; each < 2; ++each) {
    const unsigned line = (kSumsLines ? 2 * place.pair : place.row) + each;
    const unsigned index = kSumsLines ? place.row : 2 * place.pair;
    const SharedAddress first = boxes + (index / kChunk * kBoxBytes + line * 128 +
                                         ((index % kChunk * 4) ^ (line % 8 * 16)));
#pragma unroll
    for (int eighth = 0; eighth < kBlock / 8; ++eighth) {
      if constexpr (kSumsLines) {
        const float2 rows = load_shared_pair(first + eighth * 8 * 128);
        values[0][2 * eighth + each] = rows.x;
        values[1][2 * eighth + each] = rows.y;
      } else {
        const float2 pair = load_shared_pair((first ^ (eighth % 4 * 32)) + eighth / 4 * kBoxBytes);
        values[each][2 * eighth] = pair.x;
        values[each][2 * eighth + 1] = pair.y;
      }
    }
  }
  return values;
}

// Four neighbouring threads hold a row.
XPUFUSE_DEVICE BlockScale scale_of(const RawValues::value_type& row) {
  std::array<float, 4> largest;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    largest[i] = fmaxf(fmaxf(fabsf(row[4 * i]), fabsf(row[4 * i + 1])),
                       fmaxf(fabsf(row[4 * i + 2]), fabsf(row[4 * i + 3])));
  }
  float all = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
  all = fmaxf(all, __shfl_xor_sync(~0U, all, 1));
  return BlockScale::of(fmaxf(all, __shfl_xor_sync(~0U, all, 2)));
}

struct SplitBlock {
  static constexpr int kSteps = kBlock / 16;
  std::array<Fragment, kSteps> high, low;
  std::array<float, 2> units;

  XPUFUSE_DEVICE explicit SplitBlock(const RawValues& values) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const BlockScale scale = scale_of(values[row]);
      units[row] = scale.unit() * kUnitCorrection;
#pragma unroll
      for (int eighth = 0; eighth < kBlock / 8; ++eighth) {
        const SplitPair parts =
            split_pair<false>(values[row][2 * eighth], values[row][2 * eighth + 1], scale.scale());
        high[eighth / 2][eighth % 2 * 2 + row] = parts.high;
        low[eighth / 2][eighth % 2 * 2 + row] = parts.low;
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      pin(high[step]);
      pin(low[step]);
    }
  }

  // Tensor cores round toward zero at every step, so the small terms go first.
  template <std::size_t kSums>
  XPUFUSE_DEVICE void start_products(std::array<float, kSums>& products, SharedAddress tile) const {
    const std::uint64_t first = describe_tile(tile, 8 * SplitMatrix::kRowBytes);
    const auto part = [first](int step, int offset) { return first + (step * 32 + offset) / 16; };
    begin_products();
    multiply<false>(products, low[0], part(0, 0));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step > 0) multiply<true>(products, low[step], part(step, 0));
      multiply<true>(products, high[step], part(step, SplitMatrix::kLowOffset));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) multiply<true>(products, high[step], part(step, 0));
    commit_products();
  }
};

XPUFUSE_DEVICE void await_turn(int half) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + half), "n"(2 * kWarpgroup) : "memory");
}
XPUFUSE_DEVICE void pass_turn(int half) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - half), "n"(2 * kWarpgroup) : "memory");
}

template <Order kOrder, int kColumns>
XPUFUSE_DEVICE void consume(const Matmul& matmul, Ring<kColumns> ring, int half) {
  const unsigned thread = threadIdx.x % kWarpgroup;
  const Place place{static_cast<int>(thread / 4 * 2), static_cast<int>(thread % 4)};
  if (half == 1) pass_turn(half);

  for (int index = blockIdx.x; index < matmul.tasks; index += gridDim.x) {
    const Task task = matmul.task(index);
    std::array<float, kColumns / 2> sums{};
    std::array<float, kColumns / 2> products{};
    for (int block = task.first_block; block < task.end_block; ++block, ring.advance()) {
      ring.filled().wait(ring.parity);
      const SplitBlock parts(load_raw<kOrder == Order::split_by_raw>(ring.box(2 * half), place));

      await_turn(half);
      parts.start_products(products, ring.split());
      pass_turn(half);
      await_products();
      pin(products);

      // Undo the scales, and go on summing in ordinary fp32, which rounds to nearest.
#pragma unroll
      for (int eighth = 0; eighth < kColumns / 8; ++eighth) {
        const float2 units = load_shared_pair(ring.units() + 4 * (8 * eighth + 2 * place.pair));
#pragma unroll
        for (int each = 0; each < 4; ++each) {
          const float product = products[4 * eighth + each] * parts.units[each / 2];
          sums[4 * eighth + each] += product * (each % 2 == 0 ? units.x : units.y);
        }
      }
      __syncwarp();
      if (thread % 32 == 0) ring.emptied().arrive();
    }
    write_tile<kOrder != Order::raw_by_split>(matmul.output, task.slice * matmul.slice_stride,
                                              task.raw_tile * kTileRows + half * kBlock + place.row,
                                              task.split_tile * kColumns + 2 * place.pair, sums);
  }
  if (half == 0) await_turn(half);
}

template <Order kOrder, int kColumns>
__global__ void __launch_bounds__(kMatmulThreads, 1)
    split_matmul(const __grid_constant__ Matmul matmul) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  constexpr SharedAddress kPeriod = Ring<kColumns>::kSwizzlePeriod;
  const auto start = static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
  const Ring<kColumns> ring{(start + kPeriod - 1) / kPeriod * kPeriod};
  if (threadIdx.x < Ring<kColumns>::kStages) {
    const Ring<kColumns> own{ring.base, static_cast<int>(threadIdx.x)};
    own.filled().initialize(4);
    own.emptied().initialize(2 * kWarpgroup / 32);
  }
  __syncthreads();
  gpu::await_earlier_kernels();

  // The shuffle tells the compiler that a warp's threads agree.
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % 32 == 0) produce<kOrder == Order::split_by_raw>(matmul, ring, warp);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<kOrder>(matmul, ring, warp / 4 - 1);
  }
#endif
}

}  // namespace xpufuse::cuda
