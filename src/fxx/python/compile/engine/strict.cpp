#include "fxx/python/compile/compile.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"

namespace fxx::compile {
namespace {

bool is_native(py::handle callee) {
  PyObject* raw = callee.ptr();
  return PyCFunction_Check(raw) || Py_IS_TYPE(raw, &PyMethodDescr_Type) ||
         is_cached_function(callee) || (PyType_Check(raw) && !is_python_class(as_type(callee)));
}

class Auditor final : public Observer {
 public:
  bool watches(py::handle code) override { return !is_pytorchs(find_author(code)); }

  void before(Step& step) override {
    if (step.instruction().op != Op::Call && step.instruction().op != Op::CallSpread) return;
    py::handle callee = step.call().function;
    if (PyMethod_Check(callee.ptr())) callee = PyMethod_GET_FUNCTION(callee.ptr());
    const Role role = role_of(callee);
    const Rule* rule = is_native(callee) ? native_rule(callee) : nullptr;
    Rule::Handler* handler = rule != nullptr ? rule->handler : unknown;
    // The engine does not look into these either.
    if (role == Role::Log || role == Role::Query || handler == query || handler == call_cached ||
        handler == effect || handler == located_effect)
      return step.set_callee(unwatched(step.callee()));
    if (is_native(callee) && handler == unknown && !hooks().is_excused(callee).cast<bool>())
      refuse(Reason::UnknownCall, describe_callee(Call(callee, {})));
  }

 private:
  static py::object unwatched(py::object callee) {
    return py::cpp_function(
        [callee = std::move(callee)](const py::args& args, const py::kwargs& kwargs) {
          const Stepper::Switch off(false);
          return call_python(callee, args, kwargs);
        });
  }
};

}  // namespace

py::object call_strictly(py::handle function, const py::tuple& args, const py::dict& kwargs) {
  Auditor auditor;
  const Stepper stepper(auditor);
  return call_python(function, args, kwargs);
}

}  // namespace fxx::compile
