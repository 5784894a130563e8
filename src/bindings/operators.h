#pragma once

#include <nanobind/nanobind.h>

namespace xpufuse::bindings {

// Adds Stream and the operators, which are the same in every back end's module.
void bind_operators(nanobind::module_& module);

}  // namespace xpufuse::bindings
