// The forward pass, and the input's gradient, which is the forward pass of the mirrored filters.
// Of the transformed tiles and the transformed filters, the smaller set is made once and shared;
// each task makes its piece of the larger set and uses it while it is in cache.
#include "core/workspace.h"
#include "cpu/kernels/output.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/winograd.h"
#include "cpu/kernels/winograd_tiles.h"
#include "cpu/parallel.h"

namespace xpufuse::cpu::XPUFUSE_ISA::winograd {
namespace {

// Summing in short runs keeps the error level as the channels grow.
constexpr Index kRunDepth = 128;
// A task owns this many tiles or output channels, and meets kLongSide of the shared set at a time.
constexpr Index kTilesPerTask = 48;
constexpr Index kChannelsPerTask = 32;
constexpr Index kLongSide = 96;

struct Convolution {
  Tensor x;
  Tensor weight;
  bool mirrored;  // The weight's two channel dimensions swap, and its taps reverse.
  Conv2dGeometry::Pair padding;
  Tensor out;
  Output output;
  TileGrid grid;

  [[nodiscard]] Index in_channels() const { return x.shape[1]; }
  [[nodiscard]] Index out_channels() const { return out.shape[1]; }
};

constexpr Index kGatheredDepth = 32;
using GatheredTaps = std::array<float, kTaps * kGatheredDepth * kTileColumns>;

// Copies the filters of a panel of output channels, and of the input channels from `first` on, so
// that a vector holds several output channels. Returns the floats between taps and between inputs.
std::pair<Index, Index> gather_taps(const Convolution& conv, Index channel, Index first,
                                    GatheredTaps& taps) {
  constexpr Index kPanel = kGatheredDepth * kTileColumns;
  const Elements weight(conv.weight.data, conv.weight.dtype);
  const Index stored_channels = conv.weight.shape[1];
  const Index filter_stride = kTaps * stored_channels;
  if (conv.weight.is_channels_last()) {
    for (Index tap = 0; tap < kTaps; ++tap) {
      const Slab slab{weight + tap * stored_channels, conv.out_channels(), conv.in_channels(),
                      conv.mirrored ? 1 : filter_stride, conv.mirrored ? filter_stride : 1};
      pack_panels(slab.part(channel, kTileColumns, first, kGatheredDepth), &taps[tap * kPanel]);
    }
    return {kPanel, kTileColumns};
  }

  if (!conv.mirrored) {
    const Slab slab{weight, conv.out_channels(), filter_stride, filter_stride, 1};
    pack_panels(slab.part(channel, kTileColumns, first * kTaps, kGatheredDepth * kTaps),
                taps.data());
    return {kTileColumns, kTaps * kTileColumns};
  }
  for (Index input = 0; input < std::min(kGatheredDepth, conv.in_channels() - first); ++input) {
    const Elements filters = weight + ((first + input) * filter_stride + channel * kTaps);
    for (Index at = 0; at < kTaps * kTileColumns; at += kLineFloats) {
      __builtin_prefetch(filters.address(8 * filter_stride + at), 0, 2);
    }
    for (Index lane = 0; lane < kTileColumns; lane += kLanes) {
      const Index count = stored_channels - channel - lane;
      const Taps each = load_taps(filters + (count > 0 ? lane * kTaps : 0), count);
      for (Index tap = 0; tap < kTaps; ++tap) {
        store(&taps[(input * kTaps + tap) * kTileColumns + lane], each[tap]);
      }
    }
  }
  return {kTileColumns, kTaps * kTileColumns};
}

// Fills one panel of `to`, at `column`, from the filters of the output channels from `channel` on.
void transform_filters(const Convolution& conv, Index channel, const Spectrum& to, Index column) {
  alignas(64) GatheredTaps taps;
  const Index point_stride = to.point_stride();
  for (Index first = 0; first < conv.in_channels(); first += kGatheredDepth) {
    const auto [tap_stride, input_stride] = gather_taps(conv, channel, first, taps);
    const float* const first_tap = &taps[conv.mirrored ? (kTaps - 1) * tap_stride : 0];
    const Index step = conv.mirrored ? -tap_stride : tap_stride;
    float* const panel = to.at(first, column);
    const Index floats = std::min(kGatheredDepth, conv.in_channels() - first) * kTileColumns;
    for (Index i = 0; i < floats; i += kLanes) {
      const float* const filter = first_tap + i / kTileColumns * input_stride + i % kTileColumns;
      PointWalker points(panel + i, point_stride);
      transform_square<FilterTransform>(
          [&](Index y, Index x)
              XPUFUSE_INLINE_LAMBDA { return load(filter + (y * kFilterSide + x) * step); },
          [&](Index /*y*/, Index /*x*/, Vec value)
              XPUFUSE_INLINE_LAMBDA { store(points.next(), value); });
    }
  }
}

// Some tiles by some output channels, and where each starts in its spectrum.
struct Block {
  Index first_tile, tiles, input_row;
  Index first_channel, channels, filter_column;
};

void multiply(const Block& block, const Spectrum& inputs, const Spectrum& filters,
              const Spectrum& products) {
  const Index depth = filters.rows;
  const Index tiles = ceil_div(block.tiles, kTileRows) * ceil_div(block.channels, kTileColumns);
  const Index run = even_block(depth, kRunDepth, Prefetcher::kDepthPerStep);
  for (Index point = 0; point < kPoints; ++point) {
    const float* left = inputs.at(block.input_row, 0) + point * inputs.point_stride();
    const float* right = filters.at(0, block.filter_column) + point * filters.point_stride();
    float* sums = products.data + point * products.point_stride();
    // The next point's larger operand is the one that is least likely to be in L2.
    const Index step = point + 1 < kPoints ? 1 : 0;
    const Prefetcher::Region next_left{left + step * inputs.point_stride(),
                                       4 * block.tiles * inputs.group};
    const Prefetcher::Region next_right{right + step * filters.point_stride(),
                                        4 * depth * round_up(block.channels, kTileColumns)};
    Prefetcher prefetcher(block.tiles > block.channels ? next_left : next_right, tiles, depth);
    for (Index k = 0; k == 0 || k < depth; k += run) {
      multiply_tiles(
          block.tiles,
          [=, stride = inputs.group](Index row) { return ByRows{left + row * stride + k, stride}; },
          {right + k * kTileColumns, block.channels, std::min(run, depth - k),
           depth * kTileColumns},
          prefetcher, {sums, products.group, k > 0});
    }
  }
}

void write_tiles(const Convolution& conv, const Block& block, const Spectrum& products) {
  const Index channels = conv.out_channels();
  const Index height = conv.out.shape[2];
  const Index width = conv.out.shape[3];
  const Index point_stride = products.point_stride();
  const Output output = conv.output;
  for (Index row = 0; row < block.tiles; ++row) {
    const auto corner = conv.grid.corner(block.first_tile + row);
    const Index origin = ((corner.sample * height + corner.top) * width + corner.left) * channels;
    for (Index column = 0; column < block.channels; column += kLanes) {
      const Index channel = block.first_channel + column;
      transform_square<OutputTransform>(
          PointReader(products.data + row * products.group + column, point_stride, products.group),
          [&](Index y, Index x, Vec value) XPUFUSE_INLINE_LAMBDA {
            if (corner.top + y >= height || corner.left + x >= width) return;
            const Index at = origin + (y * width + x) * channels + channel;
            __builtin_prefetch(output.out.address(at + kOutputSide * channels), 0, 2);
            output.write(at, channel, channels - channel, value);
          });
    }
  }
}

Spectrum input_spectrum(const Convolution& conv, Index tiles) {
  // An odd number of lines in a row keeps a register tile's rows in different cache sets.
  const Index padded = round_up(conv.in_channels(), kLanes);
  return {nullptr, tiles, conv.in_channels(), padded % 256 == 0 ? padded + kLineFloats : padded};
}

void run_with_shared_filters(const Stream& stream, const Convolution& conv) {
  const Index channels = round_up(conv.out_channels(), kTileColumns);
  const Index tiles =
      even_block(ceil_div(conv.grid.count, stream.threads), kTilesPerTask, kTileRows);
  const Index chunk = even_block(channels, kLongSide, kTileColumns);
  Spectrum filters{nullptr, conv.in_channels(), channels, kTileColumns};
  const Spectrum inputs = input_spectrum(conv, tiles);
  const Spectrum products{nullptr, tiles, chunk, chunk};
  const Index per_thread = inputs.floats() + products.floats();
  const Workspace<float> memory(stream, filters.floats() + stream.threads * per_thread);
  filters.data = memory.data();

  parallel_for(stream.threads, channels / kTileColumns, [&](Index panel, int /*thread*/) {
    transform_filters(conv, panel * kTileColumns, filters, panel * kTileColumns);
  });
  parallel_ranges(stream.threads, conv.grid.count, tiles, [&](Index first, Index last, int thread) {
    float* const own = &memory[filters.floats() + thread * per_thread];
    const Spectrum own_inputs = inputs.in(own);
    const Spectrum own_products = products.in(own + inputs.floats());
    for (Index tile = first; tile < last; ++tile) {
      transform_input(conv.x, 0, conv.grid.corner(tile), conv.padding, own_inputs, tile - first);
    }
    for (Index channel = 0; channel < conv.out_channels(); channel += chunk) {
      const Block block{
          first, last - first, 0, channel, std::min(chunk, conv.out_channels() - channel), channel};
      multiply(block, own_inputs, filters, own_products);
      write_tiles(conv, block, own_products);
    }
  });
}

void run_with_shared_inputs(const Stream& stream, const Convolution& conv) {
  const Index chunk =
      even_block(ceil_div(conv.out_channels(), stream.threads), kChannelsPerTask, kTileColumns);
  const Index tiles = even_block(conv.grid.count, kLongSide, kTileRows);
  Spectrum inputs = input_spectrum(conv, conv.grid.count);
  const Spectrum filters{nullptr, conv.in_channels(), chunk, kTileColumns};
  const Spectrum products{nullptr, tiles, chunk, chunk};
  const Index per_thread = filters.floats() + products.floats();
  const Workspace<float> memory(stream, inputs.floats() + stream.threads * per_thread);
  inputs.data = memory.data();

  parallel_ranges(stream.threads, conv.grid.count, 4, [&](Index first, Index last, int /*thread*/) {
    for (Index tile = first; tile < last; ++tile) {
      transform_input(conv.x, 0, conv.grid.corner(tile), conv.padding, inputs, tile);
    }
  });
  parallel_ranges(
      stream.threads, conv.out_channels(), chunk, [&](Index first, Index last, int thread) {
        float* const own = &memory[inputs.floats() + thread * per_thread];
        const Spectrum own_filters = filters.in(own);
        const Spectrum own_products = products.in(own + filters.floats());
        for (Index channel = first; channel < last; channel += kTileColumns) {
          transform_filters(conv, channel, own_filters, channel - first);
        }
        for (Index tile = 0; tile < conv.grid.count; tile += tiles) {
          const Block block{
              tile, std::min(tiles, conv.grid.count - tile), tile, first, last - first, 0};
          multiply(block, inputs, own_filters, own_products);
          write_tiles(conv, block, own_products);
        }
      });
}

void run(const Stream& stream, const Convolution& conv) {
  if (conv.out.numel() == 0) return;
  if (conv.grid.count > conv.out_channels()) {
    run_with_shared_filters(stream, conv);
  } else {
    run_with_shared_inputs(stream, conv);
  }
}

}  // namespace

void forward(const Stream& stream, const Tensor& x, const Tensor& weight,
             Conv2dGeometry::Pair padding, const Epilogue& epilogue, const Tensor& out) {
  run(stream, {x, weight, false, padding, out, Output(epilogue, out), TileGrid(out)});
}

void input_grad(const Stream& stream, const Tensor& grad_out, const Tensor& weight,
                Conv2dGeometry::Pair padding, const Tensor& grad_x) {
  const Conv2dGeometry::Pair full{kFilterSide - 1 - padding[0], kFilterSide - 1 - padding[1]};
  run(stream, {grad_out, weight, true, full, grad_x, Output({}, grad_x), TileGrid(grad_x)});
}

}  // namespace xpufuse::cpu::XPUFUSE_ISA::winograd
