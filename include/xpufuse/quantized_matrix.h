// A matrix of 4-bit or 8-bit codes, in the one layout that every back end reads.
//
// Element (row, column) is level(code) * scale, with a scale for each row and each group of
// columns. An integer's level is code - zero, and NF4's is one of 16 fixed values.
//
// The rows lie in panels of 16, so that a vector's lanes are outputs and nothing is summed across
// them. A 32-bit word holds consecutive columns of one row: byte b has column b, and with 4 bits
// also column b + 4, in its high half. Rows are padded to whole panels, and columns to a multiple
// of 32.
#pragma once

#include <cstdint>
#include <span>

#include "xpufuse/stream.h"
#include "xpufuse/tensor.h"

namespace xpufuse {

enum class Quantization : std::uint8_t { int8, int4, nf4 };

struct QuantizedMatrix {
  static constexpr std::int64_t kPanelRows = 16;
  static constexpr std::int64_t kRunColumns = 32;

  Quantization kind = Quantization::int4;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t group_size = 0;            // A multiple of 32. The last group may be short.
  std::span<const std::uint8_t> codes{};  // Words [panels][words in a row][16], aligned to 16.
  Tensor scales{};                        // Contiguous [panels, groups, 16], aligned to 16.
  // Codes, laid out like the scales and aligned to 4. Without them an integer's zero is 8 or 128.
  std::span<const std::uint8_t> zeros{};
};

// Writes the part of the matrix that starts at a multiple of 16 rows and of 32 columns. `out` is a
// contiguous matrix of any dtype.
void dequantize(const Stream& stream, const QuantizedMatrix& matrix, std::int64_t first_row,
                std::int64_t first_column, const Tensor& out);

}  // namespace xpufuse
