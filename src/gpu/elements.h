// Reads and writes any dtype as float, a vector or one element at a time.
#pragma once

#include <array>
#include <cstdint>

#include "gpu/device.h"
#include "xpufuse/tensor.h"

namespace xpufuse::gpu {

XPUFUSE_DEVICE float widen(std::uint16_t bits, DType dtype) {
  if (dtype == DType::float16) return from_float16(bits);
  return __builtin_bit_cast(float, static_cast<std::uint32_t>(bits) << 16U);
}

XPUFUSE_DEVICE std::uint16_t narrow(float value, DType dtype) {
  return dtype == DType::float16 ? to_float16(value) : to_bfloat16(value);
}

// A dense tensor, which may be absent, whose dtype is known only at run time.
struct Elements {
  void* data = nullptr;
  DType dtype = DType::float32;

  static Elements of(const Tensor& tensor) { return {tensor.data, tensor.dtype}; }

  [[nodiscard]] XPUFUSE_DEVICE float get(Index index) const {
    if (dtype == DType::float32) return static_cast<const float*>(data)[index];
    return widen(static_cast<const std::uint16_t*>(data)[index], dtype);
  }
  [[nodiscard]] XPUFUSE_DEVICE float get_or(Index index, float absent) const {
    return data == nullptr ? absent : get(index);
  }
  XPUFUSE_DEVICE void set(Index index, float value) const {
    if (dtype == DType::float32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<std::uint16_t*>(data)[index] = narrow(value, dtype);
    }
  }
};

// An Access loads first and converts later, so that several loads can be in flight.
struct ScalarAccess {
  static constexpr int kWidth = 1;
  using Values = std::array<float, kWidth>;
  using Loaded = float;
  DType dtype;

  [[nodiscard]] XPUFUSE_DEVICE Loaded load(void* data, Index index) const {
    return Elements{data, dtype}.get(index);
  }
  [[nodiscard]] static XPUFUSE_DEVICE Values convert(Loaded loaded) { return {loaded}; }
  XPUFUSE_DEVICE void store(void* data, Index index, const Values& values) const {
    Elements{data, dtype}.set(index, values[0]);
  }
};

// Four elements of any size: more would not fit the registers of an Intel GPU.
inline constexpr int kVectorWidth = 4;

template <DType kDType>
struct VectorAccess {
  static constexpr int kWidth = kVectorWidth;
  static constexpr int kWords = kWidth * size_of(kDType) / 4;
  using Values = std::array<float, kWidth>;
  struct alignas(4 * kWords) Loaded {
    std::array<std::uint32_t, kWords> words;
  };

  [[nodiscard]] static XPUFUSE_DEVICE Loaded* at(void* data, Index index) {
    return reinterpret_cast<Loaded*>(static_cast<char*>(data) + index * size_of(kDType));
  }
  [[nodiscard]] static XPUFUSE_DEVICE Loaded load(void* data, Index index) {
    return *at(data, index);
  }
  [[nodiscard]] static XPUFUSE_DEVICE Values convert(const Loaded& loaded) {
    Values values{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kDType == DType::float32) {
        values[i] = __builtin_bit_cast(float, loaded.words[i]);
      } else {
        values[i] = widen(static_cast<std::uint16_t>(loaded.words[i / 2] >> (i % 2 * 16)), kDType);
      }
    }
    return values;
  }
  static XPUFUSE_DEVICE void store(void* data, Index index, const Values& values) {
    Loaded stored{};
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kDType == DType::float32) {
        stored.words[i] = __builtin_bit_cast(std::uint32_t, values[i]);
      } else {
        const std::uint32_t second = narrow(values[2 * i + 1], kDType);
        stored.words[i] = narrow(values[2 * i], kDType) | second << 16U;
      }
    }
    *at(data, index) = stored;
  }
};

inline bool is_vector_aligned(const void* data, DType dtype) {
  return reinterpret_cast<std::uintptr_t>(data) % (kVectorWidth * size_of(dtype)) == 0;
}

template <class Function>
void with_access(DType dtype, bool vectors, const Function& function) {
  if (!vectors) {
    function(ScalarAccess{dtype});
  } else if (dtype == DType::float32) {
    function(VectorAccess<DType::float32>{});
  } else if (dtype == DType::bfloat16) {
    function(VectorAccess<DType::bfloat16>{});
  } else {
    function(VectorAccess<DType::float16>{});
  }
}

}  // namespace xpufuse::gpu
