// Notes the calls of a model's submodules while it is recorded, and what they assign to buffers.
#pragma once

#include <set>

#include "fxx/python/export/capture/result_aliases.h"
#include "fxx/python/export/module/python_program.h"
#include "fxx/python/model/module_tree.h"
#include "fxx/record/recorder.h"

namespace fxx {

/// While it lives, the classes of the submodules are called through it. Other threads pass by.
class ModuleCalls {
 public:
  ModuleCalls(const ModuleTree& tree, std::set<std::string> preserved, Recorder& recorder,
              PythonProgram& program);
  ModuleCalls(const ModuleCalls&) = delete;
  ModuleCalls& operator=(const ModuleCalls&) = delete;
  ~ModuleCalls();

  /// The innermost call under way on this thread.
  static std::shared_ptr<const ModuleCall> current();
  /// See `ResultAliases`.
  static py::handle original_of(py::handle tensor);
  static void note_key(py::handle tensor);
  static py::object separate(py::object result, const ResultAliases::Given& given);
  /// For an exported `module` that is part of the model. It takes each node that has run, and gives
  /// those recorded for it the same submodule. Empty if no such export is under way.
  static std::function<void(const Node&, const Stack&)> inner_calls_of(py::handle module);

  /// Completes the program, once its graph is. `final_value` gives the fake that a buffer holds
  /// now.
  void finish(c10::function_ref<at::Tensor(size_t input)> final_value);

 private:
  struct Module {
    const std::string* path;
    const std::string* type;
    int calls = 0;
  };

  using Rebased = std::unordered_map<const ModuleCall*, std::shared_ptr<const ModuleCall>>;

  std::shared_ptr<const ModuleCall> rebase(const ModuleCall* inner, Rebased& known);
  static PyObject* divert(PyObject* module, PyObject* args, PyObject* kwargs);
  py::object call(Module& module, py::handle self, const py::tuple& args, py::handle kwargs);
  bool is_recording() const;
  void collect_tensors(py::handle tree, Arguments& nodes, int depth = 0);
  Arguments arguments_for(const Leaves& leaves);
  void on_assignment(py::handle module, const std::string& name, py::handle value);

  std::set<std::string> preserved_;
  Recorder& recorder_;
  PythonProgram& program_;
  ResultAliases aliases_;
  ska::flat_hash_map<const PyObject*, Module> modules_;
  std::unordered_map<PyTypeObject*, std::pair<py::object, std::string>> types_;
  std::shared_ptr<const ModuleCall> innermost_;
  std::unordered_map<std::string, size_t> buffers_;   ///< Their inputs, by path.
  std::unordered_map<std::string, int> inner_calls_;  ///< How many, by path.
  std::map<size_t, at::Tensor> assigned_;
};

}  // namespace fxx
