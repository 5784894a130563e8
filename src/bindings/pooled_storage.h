// Puts memory from the buffer pool into an ordinary PyTorch storage.
//
// Nothing that PyTorch offers will do. A storage from DLPack cannot be resized. One that Python has
// seen counts as shared in recent versions, so autograd would sum its gradients into fresh memory.
// So we fill in an empty storage's first fields, once a probe has shown where they lie.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <stdexcept>

#include "xpufuse/cpu.h"

namespace xpufuse::bindings {

// The start of a c10::StorageImpl.
struct StorageHead {
  using Owner = std::unique_ptr<void, void (*)(void*)>;

  void* virtual_table;
  std::uint64_t references;
  void* data;
  Owner owner;
  std::int8_t device_type;  // 0 for the CPU.
  std::int64_t bytes;

  static StorageHead& of(nanobind::handle tensor) {
    static const nanobind::handle address_of =
        nanobind::getattr(nanobind::module_::import_("torch._C"), "_storage_address").release();
    return *static_cast<StorageHead*>(PyLong_AsVoidPtr(address_of(tensor).ptr()));
  }
};

// Whether this PyTorch has that layout. `probe` is a CPU tensor that fills a storage of its own.
inline bool can_lend(nanobind::handle probe) {
  const StorageHead& head = StorageHead::of(probe);
  const void* data = PyLong_AsVoidPtr(probe.attr("data_ptr")().ptr());
  return head.data == data && head.owner.get() == data && head.owner.get_deleter() != nullptr &&
         head.device_type == 0 && head.bytes == nanobind::cast<std::int64_t>(probe.attr("nbytes"));
}

// The memory returns to the pool when the storage dies or is resized, on any thread.
inline void lend(nanobind::handle empty, std::size_t bytes) {
  StorageHead& head = StorageHead::of(empty);
  if (head.owner || head.bytes != 0 || head.device_type != 0) {
    throw std::invalid_argument("lend: the tensor must have an empty storage on the CPU");
  }
  head.data = cpu::buffer_pool().allocate(bytes);
  head.owner = {head.data, [](void* data) { cpu::buffer_pool().release(data); }};
  head.bytes = static_cast<std::int64_t>(bytes);
}

}  // namespace xpufuse::bindings
