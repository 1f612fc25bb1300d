#include "fxx/python/compile/heap/identity.h"

#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/objects.h"

namespace fxx::compile {
namespace {

/// Guards let equal constants pass for each other. The standard library and PyTorch ask for their
/// identity only to save work.
void guard_constant(RuleContext& context, py::handle constant) {
  if (!is_small_int(constant) && context.is_called_by_user())
    context.heap.guards().check_identity(context.numbers.original(constant));
}

void guard_answer(RuleContext& context, py::handle a, py::handle b) {
  static const py::handle is_same = import_forever("operator", "is_");
  Heap& heap = context.heap;
  const bool answer = context.numbers.original(a).is(context.numbers.original(b));
  const Reg call = heap.guards().load_call(heap.register_of(is_same),
                                           {heap.register_of(a), heap.register_of(b)}, {});
  heap.guards().check_equal(call, py::bool_(answer));
}

bool is_copy(RuleContext& context, py::handle value) {
  return !context.numbers.original(value).is(value);
}

/// One operand is the program's private copy of a number that varies, or of a tuple of such.
void guard_identity_of_copy(RuleContext& context, py::handle a, py::handle b) {
  if (PyTuple_Check(a.ptr())) {
    const py::handle other = is_copy(context, a) ? b : a;
    if (!context.heap.is_constant(other)) return;  // This call has made it.
    guard_answer(context, a, b);
    guard_constant(context, other);
  } else if (!a.is(b)) {
    context.numbers.decide_identity(a, b);
    for (const py::handle operand : {a, b}) {
      if (!is_copy(context, operand)) guard_constant(context, operand);
    }
  }
}

}  // namespace

void guard_identity(RuleContext& context, py::handle a, py::handle b) {
  if (context.heap.phase() != Phase::Program || is_identity_settled(a, b)) return;
  Heap& heap = context.heap;
  if (is_tensor(a)) {
    if (!a.is(b) && context.numbers.any())
      context.recorder.speculate_distinct(as_tensor(a), as_tensor(b));
  } else if (heap.find(a) != nullptr && heap.find(b) != nullptr) {
    // Guards do not keep tuples, methods and the like apart.
    const Kind kind = heap.find(a)->kind;
    if (!a.is(b) && (kind == Kind::Tuple || kind == Kind::FrozenSet || kind == Kind::Holder))
      guard_answer(context, a, b);
  } else if ((PyTuple_Check(a.ptr()) || is_atom(a)) &&
             (is_copy(context, a) || is_copy(context, b))) {
    guard_identity_of_copy(context, a, b);
  } else if ((is_atom(a) || PyTuple_Check(a.ptr()) || PyBytes_Check(a.ptr())) &&
             heap.is_constant(a) && heap.is_constant(b) && same_value(a, b)) {
    guard_constant(context, a);
    guard_constant(context, b);
  }
}

void guard_address(RuleContext& context, py::handle object) {
  if (context.heap.phase() != Phase::Program) return;
  if (is_tensor(object)) context.recorder.speculate_unique(as_tensor(object));
  if (!is_atom(object)) return;
  context.heap.settle(object);
  guard_constant(context, object);
}

}  // namespace fxx::compile
