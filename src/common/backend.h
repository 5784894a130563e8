// A back end is a table of kernels by name. Each kernel's own file adds it, and any may be missing.
#pragma once

#include <string_view>
#include <type_traits>

#include "xpufuse/stream.h"

// Adds the function `name` to the `backend` of the namespace that this stands in. It must have the
// signature of xpufuse::name. src/runtime has checked its arguments before it is called.
#define XPUFUSE_REGISTER(name)                                      \
  const ::xpufuse::Registration name##_registration {               \
    backend, #name,                                                 \
        reinterpret_cast<::xpufuse::Backend::Address>(              \
            std::type_identity_t<decltype(&::xpufuse::name)>{name}) \
  }

// XPUFUSE_KERNEL(name)(stream, ...) calls what the stream's back end has registered as `name`.
// Without one, a plan has no kernel, and anything else throws std::invalid_argument.
#define XPUFUSE_KERNEL(name) (::xpufuse::KernelCall<decltype(::xpufuse::name)>{#name})

namespace xpufuse {

// Of a Plan that has a kernel, which would be slower than PyTorch's.
inline constexpr const char* kTooSmall = "the problem is too small to repay the call";

struct Backend {
  using Address = void (*)();
  using Closure = void (*)(const void* data);
  struct Kernels;

  const char* name = "";
  // Made by the first registration. A pointer, so that a Backend is ready before any code has run.
  Kernels* kernels = nullptr;
  // If given, it runs in each kernel's place, and runs the kernel with call(data).
  void (*wrapper)(const Stream&, const char* kernel, Closure call, const void* data) = nullptr;
  // If given, it is asked for the kernels that this one lacks.
  const Backend* next = nullptr;

  [[nodiscard]] Address find(std::string_view kernel) const;
  [[nodiscard]] Address require(std::string_view kernel) const;
};

// Made when the library loads, even for instruction sets that the processor lacks. So its work must
// stay out of line, in code that is compiled for every processor.
struct Registration {
  Registration(Backend& backend, const char* name, Backend::Address kernel) noexcept;
};

template <class Signature>
struct KernelCall;

template <class... Arguments>
struct KernelCall<Plan(const Stream&, Arguments...)> {
  const char* name;

  Plan operator()(const Stream& stream, Arguments... arguments) const {
    const Backend::Address plan = stream.backend->find(name);
    if (plan == nullptr) return {nullptr, "the back end has no kernel for this operator"};
    return reinterpret_cast<Plan (*)(const Stream&, Arguments...)>(plan)(stream, arguments...);
  }
};

template <class... Arguments>
struct KernelCall<void(const Stream&, Arguments...)> {
  const char* name;

  void operator()(const Stream& stream, Arguments... arguments) const {
    const Backend& backend = *stream.backend;
    const auto kernel =
        reinterpret_cast<void (*)(const Stream&, Arguments...)>(backend.require(name));
    const auto call = [&] { kernel(stream, arguments...); };
    if (backend.wrapper == nullptr) {
      call();
    } else {
      using Call = decltype(call);
      backend.wrapper(stream, name, [](const void* data) { (*static_cast<Call*>(data))(); }, &call);
    }
  }
};

}  // namespace xpufuse
