#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings/plans/cache.h"
#include "bindings/snapshot.h"

namespace xpufuse::bindings {
namespace {

// A function's closure may lead back to its cache.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Cache>(self)->traverse(visit, arg) : 0;
}

// NOLINTNEXTLINE(misc-const-correctness): the slot has this type.
int release(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<Cache>(self)->release();
  return 0;
}

void bind_draft(const nb::module_& module) {
  using Kind = Step::Kind;
  const auto adding = [](Kind kind) {
    return
        [kind](Draft& draft, nb::handle function, nb::handle arguments, nb::handle keywords,
               nb::handle result) { draft.add_call(kind, function, arguments, keywords, result); };
  };
  const auto any = nb::arg().none();
  nb::class_<Draft>(module, "Draft")
      .def_ro("float_slots", &Draft::float_slots)
      .def_rw("is_repeatable", &Draft::is_repeatable)
      .def("add_guard", &Draft::add_guard, any, any, any)
      .def("add_pure", adding(Kind::pure), any, any, any, any)
      .def("add_call", adding(Kind::call), any, any, any, any)
      .def("add_opaque", adding(Kind::opaque), any, any, any, any)
      .def("add_allocation", &Draft::add_allocation)
      .def("add_conditional", &Draft::add_conditional)
      .def("add_launch", &Draft::add_launch)
      .def("begin_nested", &Draft::begin_nested)
      .def("end_nested", &Draft::end_nested, any)
      .def("add_nesting_call", &Draft::add_nesting_call, any, any, any)
      .def("finish", &Draft::finish, any);
}

void bind_cache(const nb::module_& module) {
  module.attr("MOST_PLANS") = Cache::kMostPlans;
  nb::class_<Facts>(module, "Facts")
      .def(nb::init<const Facts::Required&, const std::vector<Facts::Call>&>());
  nb::class_<Ambient>(module, "Ambient")
      .def(nb::init<Facts, Facts, Facts, std::vector<nb::object>, nb::object>());
  module.attr("FINDS_DISPATCH_KEYS") = dispatch_keys() != nullptr;
  nb::class_<Run::Nested>(module, "Nested").def("__call__", &Run::Nested::operator());
  static std::array<PyType_Slot, 3> slots{{{Py_tp_traverse, reinterpret_cast<void*>(&traverse)},
                                           {Py_tp_clear, reinterpret_cast<void*>(&release)},
                                           {0, nullptr}}};
  nb::class_<Cache>(module, "Cache", nb::type_slots(slots.data()), nb::is_weak_referenceable())
      .def(nb::init<nb::object, Ambient&, bool>(), nb::keep_alive<1, 3>())
      .def_ro("plans", &Cache::plans)
      .def("call", &Cache::call)
      .def("clear", &Cache::clear);
}

}  // namespace
}  // namespace xpufuse::bindings

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares it.
NB_MODULE(_plans, module) {
  namespace bindings = xpufuse::bindings;
  bindings::TensorReader::get();
  bindings::Signature::device_type();
  bindings::PausedRecorder::stack();
  // Python keeps its plans until it exits, which nanobind would report as a leak.
  nanobind::set_leak_warnings(false);
  bindings::translate_out_of_memory();
  bindings::bind_draft(module);
  bindings::bind_cache(module);
  bindings::bind_snapshot(module);
}
