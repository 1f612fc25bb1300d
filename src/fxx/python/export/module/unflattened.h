// A hierarchy of modules whose graphs run on the executable. Submodules and state are looked up on
// each call, so they can be replaced. A call of a plain submodule never enters Python.
#pragma once

#include "fxx/python/export/module/python_program.h"

namespace fxx {

/// What one module runs.
class Unit {
 public:
  /// Gives `root` the program's submodules and state, and each its unit. `program` is a
  /// `PythonProgram`.
  static void populate(const py::object& program, py::handle root, const py::dict& tensors);

  py::object call(py::handle module, const py::tuple& args, const py::dict& kwargs) const;
  const Graph& graph() const;
  Unit with_graph(const Graph& edited) const;

 private:
  struct Family;
  class Lookups;
  /// A parent's graph may call directly, or through Python and its hooks.
  enum class Caller : uint8_t { User, Parent, Hooks };

  Unit(std::shared_ptr<Family> family, size_t index) : family_(std::move(family)), index_(index) {}
  /// The unit of a module, or null.
  static const Unit* of(py::handle module);
  bool operator==(const Unit& other) const {
    return family_ == other.family_ && index_ == other.index_;
  }

  Stack run(py::handle module, const Stack& inputs, Caller caller) const;
  py::object call_from_parent(py::handle module, const py::tuple& args,
                              const py::dict& kwargs) const;
  py::object call_preserved(py::handle module, const py::tuple& args, const py::dict& kwargs,
                            const Unit* meant) const;
  Stack bind_preserved(const py::tuple& args, const py::dict& kwargs) const;
  void check_alone(const Stack& inputs) const;
  void check_measured(const Stack& inputs, const Stack& results) const;

  std::shared_ptr<Family> family_;
  size_t index_;
  std::shared_ptr<const Graph> edited_;
  std::shared_ptr<const Executable> edited_executable_;
};

}  // namespace fxx
