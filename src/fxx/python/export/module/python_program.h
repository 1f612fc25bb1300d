// An exported program, with what it takes to call it from Python, and the modules that hold its
// state under the model's own names.
#pragma once

#include <map>
#include <unordered_map>

#include "fxx/python/convert/signature.h"
#include "fxx/record/modes.h"
#include "fxx/record/program.h"
#include "fxx/runtime/executable.h"

namespace fxx {

/// The submodules on the way to some paths. The first is the root, and parents come first.
class Owners {
 public:
  struct Entry {
    size_t parent;
    py::str name;
  };

  /// The index of the module at `path`.
  size_t add(const std::string& path);
  /// The same for the module that holds what is at `path`.
  size_t add_holder(const std::string& path);
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_ = {{0, py::str()}};
  std::unordered_map<std::string, size_t> indices_ = {{"", 0}};
};

struct PythonProgram {
  /// Where a module keeps an input that is state.
  struct StateSlot {
    py::str path;
    size_t owner;
    py::str name;
  };

  /// Sets `flat`, and all that follows from it.
  void set_flat(Program program);
  /// Gives each input that is state its place among `modules`.
  std::vector<StateSlot> place_state(Owners& modules) const;

  Program flat;
  Owners owners;
  std::vector<StateSlot> state;
  Signature signature;
  std::map<size_t, Signature> preserved;  ///< By the index of the call.
  ModeStates modes;

  /// Made on first use, with the GIL held.
  const Executable& executable(size_t variant = 0) const;
  mutable std::vector<std::shared_ptr<const Executable>> lazy_executables;
};

py::dict attributes_of(py::handle module);
/// The dict in which a module keeps state of a kind.
py::dict member_dict(py::handle module, InputKind kind);
py::dict children_of(py::handle module);

/// An empty module of a subclass of `Holder`.
py::object blank_module(py::handle type, py::handle training);

/// Gives `root` a blank submodule for each of `owners`, and puts the tensors in their places. It
/// returns all those modules.
std::vector<py::object> fill(py::handle root, py::handle type, const Owners& owners,
                             const Program& program,
                             std::span<const PythonProgram::StateSlot> places,
                             const py::dict& tensors);

}  // namespace fxx
