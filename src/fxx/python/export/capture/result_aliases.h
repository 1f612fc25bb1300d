// A submodule may return the very tensor that it was given, as `nn.Identity` does. Its caller then
// gets a second object for that tensor, so that the graph tells the uses of the result from those
// of the argument. Otherwise a replacement of the submodule would act on both. The same goes for
// `contiguous()`, which makes a copy when a later call has other strides.
#pragma once

#include <map>

#include "fxx/python/cpython/python.h"
#include "fxx/record/program.h"
#include "fxx/record/recorder.h"

namespace fxx {

class ResultAliases {
 public:
  /// A tensor among a call's arguments, and the node that held it when the call began.
  struct Given {
    py::handle tensor;
    Node* node;
  };
  using Givens = c10::SmallVector<Given, 4>;

  explicit ResultAliases(Recorder& recorder) : recorder_(recorder) {}

  Givens given(const py::tuple& args, py::handle kwargs) const;
  /// `result`, with an alias in the place of any argument.
  py::object separate(py::object result, const Givens& givens);
  /// The tensor itself, if it is no alias.
  py::handle original_of(py::handle tensor) const;
  /// Refuses two objects for one tensor as keys, since a dict or a set would keep them apart.
  void note_key(py::handle tensor);
  /// Erases the nodes that turned out to tell nothing apart.
  void finish(Program& program);

  /// Adds a node that gives back the tensor itself.
  static void pass_through(const at::Tensor& tensor);

 private:
  struct Alias {
    py::object alias;
    py::object original;
    Node* argument;
    Node* result;
    bool has_own_node;
  };

  Recorder& recorder_;
  std::vector<Alias> aliases_;
  std::map<const PyObject*, py::object> keys_;  ///< By their originals.
};

}  // namespace fxx
