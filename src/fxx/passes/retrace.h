// Records a program again by running its graph on fakes. Passes that are easier to write as an
// interpreter build on it, and get every new node's shape for nothing.
#pragma once

#include <c10/core/GradMode.h>

#include "fxx/interpreter/interpreter.h"
#include "fxx/record/program.h"
#include "fxx/record/recorder.h"

namespace fxx {

struct Retraced {
  Program program;
  /// The tensors for state that the old program did not have. It follows the old state.
  std::vector<at::Tensor> constants;
};

class Retracer : public Host {
 public:
  /// `language` is that of any function that the graph, or a pass, may call.
  Retracer(const Program& source, Host& language);

  /// May add to the updates, and to their results.
  using Finish = c10::function_ref<void(Stack& results, std::vector<Program::Update>& updates)>;
  Retraced run(Interpreter& interpreter, Finish finish = nullptr);

 protected:
  Recorder& recorder() { return recorder_; }
  /// Grows when a dynamic dimension is fixed to one value, or may no longer be 1.
  size_t lost_freedom() const;

 private:
  struct Made {
    c10::IValue value;
    Argument argument;
    const Node* last = nullptr;
  };

  Origin origin() override { return origin_; }
  std::optional<c10::Scalar> symbolic_number(const at::Tensor& wrapped) override;
  c10::IValue unwrap_number(const c10::IValue& number) override;
  Node* lift_constant(const at::Tensor& real, bool literal, const AddInput& add) override;
  bool opens_functions() const override { return true; }

  c10::SymInt renewed(const c10::SymInt& number);
  c10::IValue fake_for(const Program::Input& input);
  void step(Interpreter& interpreter, const Node& node);
  Retraced assemble(std::vector<Program::Update> updates);

  const Program& source_;
  Host& language_;
  Origin origin_;
  std::vector<Made> made_;         ///< By the id of the old node.
  std::vector<bool> is_boundary_;  ///< Whether a call of a submodule names the old node.
  ska::flat_hash_map<const Expr*, c10::Scalar> symbols_;
  std::vector<Program::Dimension> dimensions_;
  std::vector<Program::Input> new_state_;
  std::vector<at::Tensor> constants_;
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  Recorder recorder_{*graph_, *this};
};

/// The same program with a value for each node, and with each function that has a backward of its
/// own replaced by its operators.
Retraced retrace(const Program& program, Host& language);
/// The program for the sizes, strides, dtypes and numbers of `inputs`, one for each of its own,
/// with a value for each node. It need not have had any.
Retraced infer_shapes(const Program& program, const Stack& inputs, Host& language);

}  // namespace fxx
