#include "sycl/gemm/onednn.h"

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>

namespace xpufuse::xpu {
namespace {

struct Library {
  decltype(&xpufuse_make_primitives) make_primitives = nullptr;
  std::string error{};
};

// Tells one SYCL runtime from another, by a function that every release has.
void* sycl_runtime_of(void* library) { return dlsym(library, "__sycl_register_lib"); }

// Nothing is ever unloaded, since oneDNN's caches last until the process ends.
Library load_library() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&load_library), &own);
  const auto path = std::filesystem::path(own.dli_fname).replace_filename("libxpufuse_onednn.so");
  // libdnnl would look for TBB only in its own folder, and we also look in torch's.
  dlopen("libtbb.so.12", RTLD_NOW);
  void* library = dlopen(path.c_str(), RTLD_NOW);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
  if (library == nullptr) return {.error = dlerror()};
  // Its name is the same for every runtime, and another one must not get our queue.
  void* onednn = dlopen("libdnnl.so.3", RTLD_NOW | RTLD_NOLOAD);
  void* back_end = dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  if (onednn != nullptr && sycl_runtime_of(onednn) != sycl_runtime_of(back_end)) {
    return {.error = "libdnnl.so.3 was built for another SYCL runtime"};
  }
  return {reinterpret_cast<decltype(Library::make_primitives)>(
      dlsym(library, "xpufuse_make_primitives"))};
}

}  // namespace

OneDnn::OneDnn(void* queue, const Options& options) {
  static const Library library = load_library();
  if (library.make_primitives == nullptr) {
    objection_ = "oneDNN, which the xpu extra brings, did not load: " + library.error;
    return;
  }
  try {
    library.make_primitives(queue, options, primitives_);
  } catch (const std::runtime_error& error) {
    objection_ = std::string("oneDNN cannot use this device, perhaps for lack of its OpenCL ") +
                 "driver: " + error.what();
  }
}

Primitives& OneDnn::primitives() const {
  if (!primitives_) throw std::runtime_error(objection_);
  return *primitives_;
}

}  // namespace xpufuse::xpu
