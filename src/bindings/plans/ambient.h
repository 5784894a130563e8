// The state of the thread and the process on which every plan depends, besides its arguments.
#pragma once

#ifdef __linux__
#include <dlfcn.h>
#endif

#include <optional>
#include <utility>
#include <vector>

#include "bindings/plans/query.h"

namespace xpufuse::bindings {

class Facts {
 public:
  using Call = std::pair<nb::object, nb::tuple>;  // A function and its arguments.
  using Required = std::vector<std::pair<Call, nb::object>>;

  Facts(const Required& required, const std::vector<Call>& flags) {
    for (const auto& [call, value] : required) required_.emplace_back(query_of(call), value);
    for (const Call& call : flags) flags_.push_back(query_of(call));
  }

  // The flags as bits, if each required call gives the value beside it.
  std::optional<std::int64_t> read() const {
    for (const auto& [query, value] : required_) {
      if (!query.gives(value)) return std::nullopt;
    }
    std::int64_t bits = 0;
    for (const Query& flag : flags_) bits = 2 * bits + PyObject_IsTrue(flag().ptr());
    return bits;
  }

 private:
  Query query_of(const Call& call) {
    kept_.push_back(call);
    return {call.first, call.second};
  }

  std::vector<Call> kept_;
  std::vector<std::pair<Query, nb::object>> required_;
  std::vector<Query> flags_;
};

// Those that this thread includes and excludes, where PyTorch's library shows them. Between two
// small operators, one look at these saves microseconds over asking for each fact through Python.
using DispatchKeys = std::array<std::uint64_t, 2>;

inline const DispatchKeys* dispatch_keys() {
#ifdef __linux__
  static void* const library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  thread_local const void* const keys =
      library == nullptr ? nullptr : dlsym(library, "_ZN3c104impl26raw_local_dispatch_key_setE");
  return static_cast<const DispatchKeys*>(keys);
#else
  return nullptr;
#endif
}

class Ambient {
 public:
  // `of_dispatcher` follow from the dispatch keys. `of_kernels` do not matter to PyTorch's calls.
  Ambient(Facts general, Facts of_dispatcher, Facts of_kernels, std::vector<nb::object> types,
          nb::object recording)
      : constant_types(std::move(types)),
        record(std::move(recording)),
        general_(std::move(general)),
        of_dispatcher_(std::move(of_dispatcher)),
        of_kernels_(std::move(of_kernels)) {}

  std::vector<nb::object> constant_types;
  nb::object record;  // Of the draft, the function, and its arguments and keywords.

  // A word of the signature. Without one, a call runs its Python.
  std::optional<std::int64_t> read() {
    const auto general = general_.read();
    if (!general) return std::nullopt;
    if (const DispatchKeys* keys = dispatch_keys(); keys == nullptr || *keys != latest_keys_) {
      latest_bits_ = of_dispatcher_.read();
      if (keys != nullptr) latest_keys_ = *keys;
    }
    return latest_bits_ ? std::optional(*general << 32 | *latest_bits_) : std::nullopt;
  }

  bool allows_kernels() const { return of_kernels_.read().has_value(); }

 private:
  Facts general_, of_dispatcher_, of_kernels_;
  std::optional<DispatchKeys> latest_keys_;
  std::optional<std::int64_t> latest_bits_;
};

}  // namespace xpufuse::bindings
