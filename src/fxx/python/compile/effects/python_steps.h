// What a cached call does to Python's objects: it builds the fresh ones that outlive the call, and
// repeats the program's writes and its effects, in their order.
#pragma once

#include "fxx/python/compile/guards/guards.h"
#include "fxx/python/compile/heap/kinds.h"

namespace fxx::compile {

struct Operand {
  enum class From : uint8_t { Constant, Register, Tensor };

  static Operand constant(py::handle value) { return {From::Constant, 0, borrow(value)}; }
  static Operand in(Reg reg) { return {From::Register, reg}; }
  static Operand tensor(size_t position) { return {From::Tensor, static_cast<uint32_t>(position)}; }

  py::handle get(const Registers& registers, std::span<const py::object> tensors) const {
    return from == From::Constant   ? value
           : from == From::Register ? registers[index]
                                    : tensors[index];
  }

  From from;
  uint32_t index;
  py::object value;  ///< May be null.
};
using Operands = std::vector<Operand>;

using Values = std::span<PyObject* const>;
using Action = py::object (*)(Values);

/// Each comment lists the operands. None of these runs code that a subclass overrides.
namespace actions {
/// The keywords or null, a callee, and its arguments.
py::object call(Values values);
/// A tuple for `set_function_state`, and then as for `call`.
py::object call_under_modes(Values values);
/// The same, but first the number of callers to stand in for, and their code and globals.
py::object call_from(Values values);
/// A class, and the arguments for its C base's `__new__`.
py::object allocate(Values values);
/// The items.
py::object tuple(Values values);
/// Code and globals.
py::object function(Values values);
/// Its code, its name and its qualified name.
py::object generator(Values values);
/// A plain tensor, and the subclass that it is to have.
py::object set_class(Values values);
/// An object.
py::object instance_dict(Values values);
/// A container, its kind, and its new contents.
py::object refill(Values values);
/// As for `call`, with an `lru_cache`. It counts a hit, and never runs the function.
py::object hit_cache(Values values);
/// Each takes the first two operands of the write below with the same name.
py::object get_entry(Values values);
py::object get_class_attribute(Values values);
py::object get_member(Values values);
/// A dict, a key, and a value or null.
py::object set_entry(Values values);
/// A class, a name, and a value or null.
py::object set_class_attribute(Values values);
/// An object, an offset, and a value or null.
py::object set_member(Values values);
/// A tensor, and its gradient or None.
py::object set_gradient(Values values);
}  // namespace actions

class PythonSteps {
 public:
  void add(Action action, Operands operands, Reg result) {
    steps_.push_back({action, std::move(operands), result});
  }
  size_t size() const { return steps_.size(); }
  /// Whether it would be given the same from either.
  bool reads_alike(const Registers& a, const Registers& b) const;
  void run(Registers& registers, std::span<const py::object> tensors) const {
    run(registers, tensors, 0, steps_.size());
  }
  void run(Registers& registers, std::span<const py::object> tensors, size_t first,
           size_t end) const;

 private:
  struct Step {
    Action action;
    Operands operands;
    Reg result;
  };
  std::vector<Step> steps_;
};

/// The first of a segment's writes, as long as they need nothing from its graph. They are repeated
/// if a node fails when it is too late to run the segment again.
struct EarlyWrites {
  /// Those that came before a node.
  void run(Registers& registers, uint32_t node_id) const {
    for (size_t i = 0; i < next_nodes.size(); ++i) {
      if (next_nodes[i] <= node_id) script.run(registers, {}, i, i + 1);
    }
  }

  PythonSteps script;
  std::vector<uint32_t> next_nodes;
};

}  // namespace fxx::compile
