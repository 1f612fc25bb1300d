#include "fxx/compile/identity.h"

#include "fxx/cpython/objects.h"
#include "fxx/export/python_values.h"

namespace fxx::compile {
namespace {

/// Guards let equal constants pass for each other. The standard library and PyTorch ask for their
/// identity only to save work.
void guard_constant(Engine& engine, py::handle constant) {
  if (!is_small_int(constant) && engine.is_called_by_user())
    engine.heap.guards().check_identity(engine.numbers.original(constant));
}

void guard_answer(Engine& engine, py::handle a, py::handle b) {
  static const py::handle is_same = import_forever("operator", "is_");
  Heap& heap = engine.heap;
  const bool answer = engine.numbers.original(a).is(engine.numbers.original(b));
  const Reg call = heap.guards().load_call(heap.register_of(is_same),
                                           {heap.register_of(a), heap.register_of(b)}, {});
  heap.guards().check({.code = Command::Equal, .a = call, .constant = py::bool_(answer)});
}

bool is_copy(Engine& engine, py::handle value) { return !engine.numbers.original(value).is(value); }

/// One operand is the program's private copy of a number that varies, or of a tuple of such.
void guard_identity_of_copy(Engine& engine, py::handle a, py::handle b) {
  if (PyTuple_Check(a.ptr())) {
    const py::handle other = is_copy(engine, a) ? b : a;
    if (!engine.heap.is_constant(other)) return;  // This call has made it.
    guard_answer(engine, a, b);
    guard_constant(engine, other);
  } else if (!a.is(b)) {
    engine.numbers.decide_identity(a, b);
    for (const py::handle operand : {a, b}) {
      if (!is_copy(engine, operand)) guard_constant(engine, operand);
    }
  }
}

}  // namespace

void guard_identity(Engine& engine, py::handle a, py::handle b) {
  if (engine.heap.phase() != Phase::Program || is_identity_settled(a, b)) return;
  Heap& heap = engine.heap;
  if (is_tensor(a)) {
    if (!a.is(b) && engine.numbers.any()) engine.tape.guess_distinct(as_tensor(a), as_tensor(b));
  } else if (heap.find(a) != nullptr && heap.find(b) != nullptr) {
    // Guards do not keep tuples, methods and the like apart.
    const Kind kind = heap.find(a)->kind;
    if (!a.is(b) && (kind == Kind::Tuple || kind == Kind::FrozenSet || kind == Kind::Holder))
      guard_answer(engine, a, b);
  } else if ((PyTuple_Check(a.ptr()) || is_atom(a)) && (is_copy(engine, a) || is_copy(engine, b))) {
    guard_identity_of_copy(engine, a, b);
  } else if ((is_atom(a) || PyTuple_Check(a.ptr()) || PyBytes_Check(a.ptr())) &&
             heap.is_constant(a) && heap.is_constant(b) && same_value(a, b)) {
    guard_constant(engine, a);
    guard_constant(engine, b);
  }
}

void guard_address(Engine& engine, py::handle object) {
  if (engine.heap.phase() != Phase::Program) return;
  if (is_tensor(object)) engine.tape.guess_unique(as_tensor(object));
  if (!is_atom(object)) return;
  engine.heap.settle(object);
  guard_constant(engine, object);
}

}  // namespace fxx::compile
