// Rows that are too long for registers, cut into segments that one work-group each streams through.
// A row may start anywhere: the elements around its aligned vectors are taken one at a time.
#pragma once

#include "common/shapes.h"
#include "gpu/elements.h"

namespace xpufuse::gpu {

XPUFUSE_DEVICE Elements advanced(Elements tensor, Index offset) {
  return {static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype), tensor.dtype};
}

struct Segments {
  // Short enough to share out evenly, and long enough to repay a work-group's reductions.
  static constexpr Index kLongest = 1 << 15;
  Index width, length, per_row;

  explicit Segments(Index width)
      : width(width),
        length(even_block(width, kLongest, Index{kGroupSize} * kVectorWidth)),
        per_row(ceil_div(width, length)) {}

  [[nodiscard]] XPUFUSE_DEVICE int size_from(Index first) const {
    return static_cast<int>(smaller(length, width - first));
  }
};

template <class DTypes>
class Segment {
  using Access = VectorAccess<DTypes>;

 public:
  static constexpr int kLoads = 2 * Access::kLoads;
  using Batch = std::array<typename Access::Values, kLoads>;

  // `to` is absent, or will be written at the same places. `items` work-items share the segment,
  // and that is a power of two.
  XPUFUSE_DEVICE Segment(Elements from, Elements to, int size, int items = kGroupSize)
      : from_(from), to_(to), size_(size), items_(items) {
    const bool agree = to.data == nullptr || lead_of(from) == lead_of(to);
    lead_ = agree ? smaller(lead_of(from), size) : size;
    end_ = size - (size - lead_) % kVectorWidth;
  }

  [[nodiscard]] XPUFUSE_DEVICE int stride() const { return items_ * kVectorWidth; }

  // Calls vectors(batch, first, count), where vector i < count starts at first + i · stride() and
  // the others hold `padding`. Then calls one(value, index) for what is left.
  template <class Vectors, class One>
  XPUFUSE_DEVICE void read(int item, float padding, const Vectors& vectors, const One& one) const {
#pragma unroll 1
    for (int first = lead_ + item * kVectorWidth; first < end_; first += kLoads * stride()) {
      const int count = (end_ - first + stride() - 1) >> exponent_of(stride());
      std::array<typename Access::Loaded, kLoads> loaded{};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        loaded[i] =
            i < count ? Access::load(from_, first + i * stride()) : Access::filled(from_, padding);
      }
      Batch batch{};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) batch[i] = Access::convert(from_, loaded[i]);
      vectors(batch, first, count);
    }
#pragma unroll 1
    for (int edge = item; edge < lead_ + size_ - end_; edge += items_) {
      const int index = edge < lead_ ? edge : end_ + edge - lead_;
      one(from_.get(index), index);
    }
  }

  // to[index] = function(from[index], index)
  template <class Function>
  XPUFUSE_DEVICE void map(int item, const Function& function) const {
    const auto vectors = [&](Batch& batch, int first, int count) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int index = first + i * stride();
#pragma unroll
        for (int j = 0; j < kVectorWidth; ++j) batch[i][j] = function(batch[i][j], index + j);
        if (i < count) Access::store(to_, index, batch[i]);
      }
    };
    read(item, 0, vectors, [&](float value, int index) { to_.set(index, function(value, index)); });
  }

 private:
  static XPUFUSE_DEVICE int lead_of(Elements tensor) {
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
    const auto element = tensor.dtype == DType::float32 ? address / 4 : address / 2;
    return static_cast<int>((0 - element) % kVectorWidth);
  }

  Elements from_, to_;
  int size_, items_;
  int lead_ = 0, end_ = 0;  // Where the vectors start and end.
};

// Calls run(DTypes{}) with the choice for tensors that all have this dtype.
template <class Run>
void with_dtypes(DType dtype, const Run& run) {
  if (dtype == DType::bfloat16) {
    run(OnlyDType<DType::bfloat16>{});
  } else if (dtype == DType::float16) {
    run(OnlyDType<DType::float16>{});
  } else {
    run(AnyDType{});
  }
}

}  // namespace xpufuse::gpu
