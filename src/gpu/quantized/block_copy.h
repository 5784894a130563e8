// Copies one block after another of a matrix of 16-byte chunks into local memory.
#pragma once

#include "gpu/tiles.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// A work-item keeps its place, since working it out for each block would hold up the products.
template <int kRows, int kChunks, int kItems>
class BlockCopy {
  using Chunk = std::array<std::uint32_t, 4>;
  static constexpr int kRowsAtOnce = kItems / kChunks;
  static_assert(kItems % kChunks == 0 && kRows % kRowsAtOnce == 0);

 public:
  // The first block starts at that row and chunk. From `rows` and `chunks` on, it gets zeros.
  XPUFUSE_DEVICE BlockCopy(const WorkGroup& group, const void* matrix, int pitch, Index row,
                           int chunk, Index rows, int chunks)
      : source_(static_cast<const Chunk*>(matrix) + (row + own_row(group)) * pitch + chunk +
                own_chunk(group)),
        pitch_(pitch),
        rows_(static_cast<int>(smaller<Index>(rows - row, INT32_MAX)) - own_row(group)),
        chunks_(chunks - chunk - own_chunk(group)) {}

  // place(row, chunk) says where that one goes.
  template <class Place>
  XPUFUSE_DEVICE void start(const WorkGroup& group, const Place& place) const {
    const int present = chunks_ > 0 ? rows_ : 0;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce) {
      copy_chunk(place(own_row(group) + down, own_chunk(group)), source_ + Index{pitch_} * down,
                 down < present);
    }
  }

  XPUFUSE_DEVICE void move_right() {
    source_ += kChunks;
    chunks_ -= kChunks;
  }

  XPUFUSE_DEVICE void move_down() {
    source_ += Index{pitch_} * kRows;
    rows_ -= kRows;
  }

 private:
  static XPUFUSE_DEVICE int own_row(const WorkGroup& group) {
    return (group.item() & (kItems - 1)) / kChunks;
  }
  static XPUFUSE_DEVICE int own_chunk(const WorkGroup& group) {
    return group.item() & (kChunks - 1);
  }

  const Chunk* source_;
  int pitch_, rows_, chunks_;
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
