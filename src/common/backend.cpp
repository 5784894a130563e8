#include "common/backend.h"

#include <stdexcept>
#include <string>
#include <unordered_map>

namespace xpufuse {

struct Backend::Kernels : std::unordered_map<std::string_view, Address> {};

Backend::Address Backend::find(std::string_view kernel) const {
  for (const Backend* table = this; table != nullptr; table = table->next) {
    if (table->kernels == nullptr) continue;
    const auto found = table->kernels->find(kernel);
    if (found != table->kernels->end()) return found->second;
  }
  return nullptr;
}

Backend::Address Backend::require(std::string_view kernel) const {
  if (const Address address = find(kernel)) return address;
  throw std::invalid_argument(std::string(kernel) + ": the " + name +
                              " back end has no kernel for this operator");
}

Registration::Registration(Backend& backend, const char* name, Backend::Address kernel) noexcept {
  // Never freed, since other threads may call kernels while the process exits.
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): nothing could catch it during loading.
  if (backend.kernels == nullptr) backend.kernels = new Backend::Kernels;
  backend.kernels->emplace(name, kernel);
}

}  // namespace xpufuse
