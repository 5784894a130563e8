#pragma once

#include "bindings/fields.h"
#include "xpufuse/attention.h"

namespace xpufuse::bindings {

// The address, shape and strides of a tensor of any dtype, or None. Returns its dtype's object.
inline nb::object read_extents(nb::handle source, Tensor& tensor) {
  if (source.is_none()) return {};
  const auto& names = TorchNames::get();
  const auto shape = nb::cast<nb::tuple>(source.attr(names.shape));
  const auto strides = nb::cast<nb::tuple>(source.attr(names.stride)());
  tensor.data = PyLong_AsVoidPtr(source.attr(names.data_ptr)().ptr());
  tensor.rank = static_cast<int>(shape.size());
  for (int dim = 0; dim < tensor.rank; ++dim) {
    tensor.shape.at(dim) = nb::cast<Index>(shape[dim]);
    tensor.strides.at(dim) = nb::cast<Index>(strides[dim]);
  }
  return source.attr(names.dtype);
}

inline Index item_size(nb::handle dtype) { return nb::cast<Index>(dtype.attr("itemsize")); }

inline bool read_index_table(nb::handle source, IndexTable& table) {
  Tensor extents;
  const nb::object dtype = read_extents(source, extents);
  if (!extents) return true;
  const Index size = item_size(dtype);
  table = {extents.data,       size == 8,
           extents.shape[0],   extents.rank == 1 ? 1 : extents.shape[1],
           extents.strides[0], extents.strides[1]};
  return (extents.rank == 1 || extents.rank == 2) && (size == 4 || size == 8);
}

inline bool read_attention_mask(nb::handle source, AttentionMask& mask) {
  const nb::object dtype = read_extents(source, mask.values);
  mask.is_boolean = mask.values && !read_dtype(dtype, mask.values.dtype);
  return !mask.is_boolean || item_size(dtype) == 1;
}

}  // namespace xpufuse::bindings

template <>
struct nanobind::detail::type_caster<xpufuse::IndexTable>
    : xpufuse::bindings::Caster<xpufuse::IndexTable, xpufuse::bindings::read_index_table> {};
template <>
struct nanobind::detail::type_caster<xpufuse::AttentionMask>
    : xpufuse::bindings::Caster<xpufuse::AttentionMask, xpufuse::bindings::read_attention_mask> {};

namespace xpufuse::bindings {

inline void bind_attention(nb::module_& module) {
  // Python's AttentionArgs, whose last two fields no kernel needs.
  using Fields = std::tuple<Tensor, Tensor, Tensor, AttentionMask, Tensor, IndexTable, IndexTable,
                            IndexTable, IndexTable, IndexTable, IndexTable, double, Index, Index,
                            double, double, bool, bool>;
  static constexpr auto attention_of = [](const Fields& fields) {
    const auto& [query, key, value, mask, slopes, seed, kept, query_starts, key_starts, lengths,
                 blocks, scale, left, right, softcap, dropout, trains, unfused] = fields;
    return Attention{query,
                     key,
                     value,
                     mask,
                     slopes,
                     seed,
                     {query_starts, key_starts, lengths, blocks},
                     static_cast<float>(scale),
                     left,
                     right,
                     static_cast<float>(softcap),
                     dropout,
                     kept};
  };
  using Outline =
      std::tuple<DType, Index, Index, Index, Index, Index, Index, bool, bool, bool, bool>;

  module.def("plan_attention", [](const Stream& stream, const Outline& outline) {
    return fields_of(plan_attention(stream, from<AttentionOutline>(outline)));
  });
  bind_kernel(module, "attention_forward",
              [](const Stream& stream, const Fields& fields, const std::array<Tensor, 2>& results) {
                attention_forward(stream, attention_of(fields), results[0], results[1]);
              });
  bind_kernel(module, "attention_backward",
              [](const Stream& stream, const Fields& fields, const Tensor& out, const Tensor& stats,
                 const Tensor& grad_out, const std::array<Tensor, 3>& grads) {
                attention_backward(stream, attention_of(fields), out, stats, grad_out,
                                   from<AttentionGrads>(grads));
              });
  bind_kernel(module, "write_paged_cache",
              [](const Stream& stream, const Tensor& key, const Tensor& value,
                 const Tensor& key_cache, const Tensor& value_cache, const IndexTable& slots) {
                write_paged_cache(stream, {key, key_cache}, {value, value_cache}, slots);
              });
}

}  // namespace xpufuse::bindings
