// A submodule may return the very tensor that it was given, as `nn.Identity` does. Its caller then
// gets a second object for that tensor, so that the graph tells the uses of the result from those
// of the argument. Otherwise a replacement of the submodule would act on both. The same goes for
// `contiguous()`, which makes a copy when a later call has other strides.
#pragma once

#include "fxx/cpython/python.h"
#include "fxx/record/flat_program.h"
#include "fxx/record/recorder.h"

namespace fxx {

class Echoes {
 public:
  /// A tensor among a call's arguments, and the node that held it when the call began.
  struct Given {
    py::handle tensor;
    Node* node;
  };
  using Givens = c10::SmallVector<Given, 4>;

  explicit Echoes(Recorder& recorder) : recorder_(recorder) {}

  Givens given(const py::tuple& args, py::handle kwargs) const;
  /// `result`, with an echo in the place of any argument.
  py::object separate(py::object result, const Givens& givens);
  /// The tensor itself, if it is no echo.
  py::handle original_of(py::handle tensor) const;
  /// Erases the nodes that turned out to tell nothing apart.
  void finish(FlatProgram& program);

  /// Adds a node that gives back the tensor itself.
  static void pass_through(const at::Tensor& tensor);

 private:
  struct Echo {
    py::object echo;
    py::object original;
    Node* argument;
    Node* result;
    bool has_own_node;
  };

  Recorder& recorder_;
  std::vector<Echo> echoes_;
};

}  // namespace fxx
