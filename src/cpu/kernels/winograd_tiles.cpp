#include "cpu/kernels/winograd_tiles.h"

namespace xpufuse::cpu::XPUFUSE_ISA::winograd {
namespace {

// The hardware cannot follow this many streams, so each access also fetches for a later one.
template <class Transform>
XPUFUSE_INLINE void transform_vector(const float* from, Index row_stride, Index pixel_stride,
                                     Index read_ahead, PointWalker<float> points,
                                     Index write_ahead) {
  const float* line = nullptr;
  transform_square<Transform>(
      [&](Index y, Index x) XPUFUSE_INLINE_LAMBDA {
        line = y == 0 ? from + x * pixel_stride : line + row_stride;
        asm("" : "+r"(line));
        if (x >= Transform::kFrom - kOutputSide) __builtin_prefetch(line + read_ahead, 0, 2);
        return load(line);
      },
      [&](Index /*y*/, Index /*x*/, Vec value) XPUFUSE_INLINE_LAMBDA {
        float* const point = points.next();
        __builtin_prefetch(point + write_ahead, 0, 2);
        store(point, value);
      });
}

template <class Transform>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): one loop nest, kept whole for speed.
void transform_tile(const Tensor& image, Index first_channel, TileGrid::Corner corner,
                    const Spectrum& to, Index row) {
  constexpr Index kFrom = Transform::kFrom;
  const Index pixel = image.shape[1];
  const Index height = image.shape[2];
  const Index width = image.shape[3];
  const auto [sample, top, left] = corner;
  const Elements pixels(image);
  const Index origin = ((sample * height + top) * width + left) * pixel + first_channel;
  const Index point_stride = to.point_stride();
  const Index first_y = std::max<Index>(0, -top);
  const Index last_y = std::min(kFrom, height - top);
  const Index first_x = std::max<Index>(0, -left);
  const Index last_x = std::min(kFrom, width - left);
  const bool in_place =
      last_y - first_y == kFrom && last_x - first_x == kFrom && pixels.dtype() == DType::float32;

  // A tile at an edge, or of another dtype, is first copied here; what lies outside stays zero.
  std::array<Vec, kFrom * kFrom> staged;
  if (!in_place) staged.fill(Vec{});

  float* group = to.at(row, 0);
  for (Index first = 0; first < to.columns; first += to.group, group += to.rows * to.group) {
    for (Index lane = 0; lane < to.group; lane += kLanes) {
      const Index at = origin + first + lane;
      const Index count = to.columns - first - lane;
      const bool whole = in_place && count >= kLanes;
      for (Index y = first_y; !whole && y < last_y; ++y) {
        for (Index x = first_x; x < last_x; ++x) {
          staged[y * kFrom + x] =
              count > 0 ? pixels.load(at + (y * width + x) * pixel, count) : Vec{};
        }
      }
      transform_vector<Transform>(
          whole ? pixels.floats() + at : reinterpret_cast<float*>(staged.data()),
          whole ? width * pixel : kFrom * kLanes, whole ? pixel : kLanes,
          whole ? kOutputSide * pixel : 0, {group + lane, point_stride}, to.group);
    }
  }
}

}  // namespace

void transform_input(const Tensor& x, Index first_channel, TileGrid::Corner corner,
                     Conv2dGeometry::Pair padding, const Spectrum& to, Index row) {
  transform_tile<InputTransform>(x, first_channel,
                                 {corner.sample, corner.top - padding[0], corner.left - padding[1]},
                                 to, row);
}

void transform_output_grad(const Tensor& grad, Index first_channel, TileGrid::Corner corner,
                           const Spectrum& to, Index row) {
  transform_tile<OutputGradTransform>(grad, first_channel, corner, to, row);
}

}  // namespace xpufuse::cpu::XPUFUSE_ISA::winograd
