// Turns the dispatcher calls of this thread into nodes, and answers them with fake tensors.
//
// The recorder sits above autograd and autocast, so it sees the operators that the program called,
// not what they decompose into. Replaying those is right for any layout, grad mode and autocast
// state, unless the program itself looked at them; `Sensitivity` says whether it did.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include "fxx/ir/graph.h"
#include "fxx/record/listener.h"
#include "fxx/record/literals.h"
#include "fxx/record/modes.h"
#include "fxx/record/number_nodes.h"
#include "fxx/record/sensitivity.h"
#include "fxx/shape/memo.h"

namespace fxx {

/// What the recorder asks of the language that runs the program. The defaults suit C++.
class Host {
 public:
  virtual ~Host() = default;

  virtual Origin origin() { return {}; }
  /// Python passes a symbolic number as a tensor with a dummy value, and hangs the number on it.
  virtual std::optional<c10::Scalar> symbolic_number(const at::Tensor& /*wrapped*/) { return {}; }
  /// Python may also wrap a symbolic number in a node of its own. This gives back fxx's.
  virtual c10::IValue unwrap_number(const c10::IValue& number) { return number; }
  /// Makes an input for a real tensor that the program reached by itself, and remembers to feed it.
  /// The host should refuse a tensor that may not be the same on every call.
  using AddInput = std::function<Node*(std::string_view name)>;
  virtual Node* lift_constant(const at::Tensor& /*real*/, bool /*literal*/, const AddInput& add) {
    return add("c_constant");
  }
  /// Refuses a fake tensor that this recording did not make.
  [[noreturn]] virtual void refuse_foreign_tensor();
};

class Recorder final : private Listener {
 public:
  /// Records on this thread until it is destroyed.
  Recorder(Graph& graph, Host& host);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() override;

  /// The recorder of this thread, unless there is none or it is itself running an operator.
  static Recorder* listening();

  /// Lets this thread compute for real until `resume`.
  void suspend();
  void resume();

  /// Makes `real` an input, ahead of the constants. Add all state before any user's input.
  Node* add_state(std::string_view name, const at::Tensor& real);
  /// Adds an input like `example`, and returns a fake for it that is no other input's.
  at::Tensor add_input(std::string_view name, const at::Tensor& example);
  /// Makes a fake tensor of an enclosing recording an input of this one.
  void pass_in(const at::Tensor& fake);
  /// The fake twin of a real tensor. One that is not state becomes a constant if it is ever used.
  at::Tensor stand_in(const at::Tensor& real);

  /// Records a call that does not go through the dispatcher, and gives it `result`.
  void record_call(Target target, const Stack& arguments, const c10::IValue& result);
  /// Whether a condition can hold. If that is undecided, the graph checks it at this point.
  bool assume(const c10::SymBool& condition);
  /// Lifts the constants among `values` now, as using them would.
  void touch(const Stack& values);
  /// Ends the graph, which will return `results`.
  Node* finish(const Stack& results);

  /// The node that holds a fake tensor now. Null for a constant that was never used.
  Node* node_of(const at::Tensor& fake) const;
  /// A copy of the real value of a tensor that was computed from literals alone.
  std::optional<at::Tensor> literal_value(const at::Tensor& tensor);
  bool has_symbols() const { return pool_->has_symbols(); }

  ModeTracker& modes() { return modes_; }
  Sensitivity& sensitivity() { return sensitivity_; }
  /// The program made this generator, so it starts afresh on each call. The graph's would not, and
  /// drawing from it is refused until it is seeded.
  void note_new_generator(at::Generator generator) { unseeded_.push_back(std::move(generator)); }

 private:
  /// A weak reference keeps the address from being reused without keeping the tensor alive.
  template <class Impl, class Null = c10::detail::intrusive_target_default_null_type<Impl>>
  using Pin = c10::weak_intrusive_ptr<Impl, Null>;
  struct Binding {
    Pin<c10::TensorImpl, c10::UndefinedTensorImpl> pin;
    Node* node;
  };
  struct Twin {
    at::Tensor real;
    at::Tensor fake;
  };

  void on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) override;

  Stack record(const Operator& op, c10::DispatchKeySet keys, Stack arguments);
  bool prepare_arguments(const Operator& op, Stack& arguments);
  Stack record_operator(const Operator& op, c10::DispatchKeySet keys, Stack arguments);
  Stack record_literal(const at::Tensor& real);
  Stack record_mode_change(const Operator& op, Stack arguments);
  Node* append_operator(const Operator& op, const Stack& arguments);
  Node* append(Target target, Arguments args, Keywords kwargs = {});
  void catch_up();

  Argument argument(const c10::IValue& value);
  Argument tensor_argument(const at::Tensor& tensor);
  Node* lift(const at::Tensor& real, bool literal);
  void bind(Node* node, const c10::IValue& result);
  void bind_tensor(const at::Tensor& fake, Node* node);
  void note_sensitivity(const Operator& op, const Stack& arguments, const Stack& results);

  Graph& graph_;
  Host& host_;
  c10::ScalarType default_dtype_;
  Origin origin_;  ///< Of the call being recorded.

  std::shared_ptr<ExprPool> pool_;
  NumberNodes numbers_;
  ModeTracker modes_;
  Literals literals_;
  ShapeMemo memo_;

  ska::flat_hash_map<const c10::TensorImpl*, Binding> bindings_;
  /// Each pair is here twice: under the real tensor and under the fake.
  ska::flat_hash_map<const c10::TensorImpl*, Twin> twins_;
  Node* last_lifted_ = nullptr;

  Sensitivity sensitivity_;
  /// Storages for which a change of layout happened to make no copy.
  std::unordered_map<const c10::StorageImpl*, Pin<c10::StorageImpl>> uncopied_;
  std::vector<at::Generator> unseeded_;
};

}  // namespace fxx
