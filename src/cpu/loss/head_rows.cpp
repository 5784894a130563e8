#include "cpu/loss/head_rows.h"

#include <cstring>

#include "cpu/device/elements.h"
#include "cpu/device/parallel.h"

namespace xpufuse::cpu::XPUFUSE_ISA {

void zero(const Tensor& tensor) {
  if (!tensor || tensor.numel() == 0) return;
  std::memset(tensor.data, 0, tensor.numel() * size_of(tensor.dtype));
}

void gather_rows(const Tensor& matrix, std::span<const Index> rows, const Scratch& to) {
  const auto [features, stride] = std::pair{matrix.shape[1], matrix.strides[1]};
  for (Index each = 0; each < std::ssize(rows); ++each) {
    const Elements from = Elements(matrix.data, matrix.dtype) + rows[each] * matrix.strides[0];
    for (Index at = 0; at < features; at += kLanes) {
      store(to.row(each) + at, stride == 1
                                   ? from.load(at, features - at)
                                   : Elements::gather(from + at * stride, stride, features - at));
    }
  }
}

void scatter_rows(const Scratch& from, std::span<const Index> rows, const Tensor& matrix) {
  const Index features = matrix.shape[1];
  for (Index each = 0; each < std::ssize(rows); ++each) {
    const Elements to = Elements(matrix.data, matrix.dtype) + rows[each] * features;
    for (Index at = 0; at < features; at += kLanes) {
      to.store(at, Elements(from.row(each)).load(at, features - at), features - at);
    }
  }
}

void add_column_sums(const Stream& stream, const Scratch& terms, Index rows, const Tensor& sums) {
  constexpr Index kColumns = 1024;
  constexpr Index kRun = 32;
  parallel_ranges(stream.threads, sums.shape[0], kColumns, [&](Index first, Index last, int) {
    const Elements totals(sums);
    for (Index start = 0; start < rows; start += kRun) {
      for (Index at = first; at < last; at += kLanes) {
        Vec run{};
        for (Index row = start; row < std::min(rows, start + kRun); ++row) {
          run += Elements(terms.row(row)).load(at, last - at);
        }
        totals.store(at, totals.load(at, last - at) + run, last - at);
      }
    }
  });
}

}  // namespace xpufuse::cpu::XPUFUSE_ISA
