// Turns the dispatcher calls of this thread into nodes, and answers them with fake tensors.
//
// The recorder sits above autograd and autocast, so it sees the operators that the program called,
// not what they decompose into. Replaying those is right for any layout, grad mode and autocast
// state, unless the program itself looked at them; `Sensitivity` says whether it did.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include "fxx/ir/graph.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/record/bindings.h"
#include "fxx/record/graph_builder.h"
#include "fxx/record/literals.h"
#include "fxx/record/modes.h"
#include "fxx/record/number_nodes.h"
#include "fxx/record/program.h"
#include "fxx/record/settings.h"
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

  /// Something was assumed about sizes, by the program or else on behalf of an operator.
  virtual void review_assumptions(bool /*by_program*/) {}
  /// The example is about to answer a question that the program has asked about numbers.
  virtual void note_decision(const Expr& /*question*/) {}
  /// The outcome that the branch being taken must have for the program not to raise, if any.
  virtual std::optional<bool> asserted_truth() { return {}; }
  /// What a node gives for the example, if the host runs the graph as it grows.
  virtual std::optional<c10::IValue> real_value(const Node& /*node*/) { return {}; }
  virtual bool has_real_values() const { return false; }
  /// Without real values, the program would have been refused here.
  virtual void note_draft_failure(Reason /*reason*/, std::string_view /*subject*/) {}
  /// May make other calls in the place of this one, and give their results.
  virtual std::optional<Stack> expand(const Operator& /*op*/, c10::DispatchKeySet /*keys*/,
                                      const Stack& /*arguments*/) {
    return {};
  }
  /// A call or a check has raised for these values, and the program may catch that and go on.
  virtual void note_failure(const Stack& /*values*/) {}
  /// The program calls another, which holds only under `condition`. `inputs` are those it is about.
  virtual void note_condition(const Condition& /*condition*/, const Stack& /*inputs*/) {}
  /// The program has read the sizes or the dtype of a node's tensor.
  virtual void note_measure(const Node& /*node*/) {}
  /// Whether a function with a backward of its own is recorded as the operators that it calls.
  virtual bool opens_functions() const { return false; }
};

class Recorder final : public GraphBuilder {
 public:
  /// Records on this thread until it is destroyed.
  /// One that records part of another's program shares its `pool`.
  Recorder(Graph& graph, Host& host, std::shared_ptr<ExprPool> pool = std::make_shared<ExprPool>());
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
  /// Adds an input like `example`, and returns a fake for it that is no other input's. `sizes` may
  /// take the place of the example's.
  at::Tensor add_input(std::string_view name, const at::Tensor& example,
                       c10::SymIntArrayRef sizes = {});
  /// Makes a fake tensor or any other value an input as it is.
  Node* pass_in(std::string_view name, const c10::IValue& value, bool is_state = false);
  /// The fake twin of a real tensor. One that is not state becomes a constant if it is ever used.
  at::Tensor stand_in(const at::Tensor& real);

  /// Another object for the same tensor, which may be bound to a node of its own. What an operator
  /// changes about one of them in place, it changes about all.
  at::Tensor add_handle(const at::Tensor& fake);

  /// A symbolic number as an argument for which an operator takes a tensor.
  at::Tensor wrap(const c10::Scalar& number);
  /// The number in a tensor that is a wrapped one.
  c10::Scalar unwrap(const at::Tensor& wrapped);

  /// Records a call that does not go through the dispatcher, and gives it `result`.
  void record_call(Target target, const Stack& arguments, const c10::IValue& result);
  void record_node(Target target, Arguments args, const c10::IValue& result);
  /// Makes the graph check that the tensors among `values` have the sizes that the fakes have.
  void check_sizes(const Stack& values);
  /// Whether a condition can hold. If that is undecided, the graph checks it at this point.
  bool assume(const c10::SymBool& condition);
  /// Makes the graph reject the sizes at which `op` would copy `source` if it has given a view of
  /// it, and the reverse.
  void keep_view_or_copy(const Operator& op, const at::Tensor& source, const at::Tensor& result);
  /// The program has relied on the identity of a tensor, or on what it shares its memory with.
  void note_sharing(const at::Tensor& fake);
  /// It may share memory with a tensor whose fake shows no sign of that, so a write is refused.
  /// `what` describes it, and outlives the recorder.
  void forbid_writes(const at::Tensor& tensor, std::string_view what);
  /// Lifts the constants among `values` now, as using them would.
  void touch(const Stack& values);
  /// Keeps the nodes that read the sizes of inputs, even if no other node reads them.
  void keep_input_sizes() { keeps_sizes_ = true; }
  /// Ends the graph, which will return `results`.
  Node* finish(const Stack& results);

  /// The node that holds a fake tensor now. Null for a constant that was never used.
  Node* node_of(const at::Tensor& fake) const { return bindings_.node_of(fake); }
  /// A copy of the real value of a tensor that was computed from literals alone.
  std::optional<at::Tensor> literal_value(const at::Tensor& tensor);
  bool has_symbols() const { return pool_->symbol_count() > 0; }

  /// A subgraph of the recording that may not stay in the graph, such as a branch. Unless it is
  /// kept, later nodes rely on nothing that it computed or assumed.
  class Subgraph {
   public:
    explicit Subgraph(Recorder& recorder);
    Subgraph(const Subgraph&) = delete;
    Subgraph& operator=(const Subgraph&) = delete;
    ~Subgraph();

    /// Adds a node that stands for `fake`, and will be an input of the subgraph.
    Node* parameter(const c10::IValue& fake);
    Region region();
    void keep();

   private:
    Recorder& recorder_;
    const Node* before_;
    size_t first_id_;
    size_t moves_;
    std::optional<ExprPool::Trial> trial_;
  };

  bool is_in_subgraph() const { return subgraph_depth_ > 0; }

  Host& host() { return host_; }
  const std::shared_ptr<ExprPool>& pool() const { return pool_; }
  Bindings& bindings() { return bindings_; }
  ModeTracker& modes() { return modes_; }
  SettingTracker& settings() { return settings_; }
  Sensitivity& sensitivity() { return sensitivity_; }
  /// The program made this generator, so it starts afresh on each call. The graph's would not, and
  /// drawing from it is refused until it is seeded.
  void note_new_generator(at::Generator generator) { unseeded_.push_back(std::move(generator)); }

 private:
  struct Twin {
    at::Tensor real;
    at::Tensor fake;
  };

  void on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) override;

  Stack record(const Operator& op, c10::DispatchKeySet keys, Stack arguments);
  bool prepare_arguments(const Operator& op, Stack& arguments);
  Stack record_operator(const Operator& op, c10::DispatchKeySet keys, Stack arguments);
  Stack record_untyped(const Operator& op, const Stack& arguments, CallArguments call);
  void assert_equal(Node* actual, const Argument& expected, const char* message);
  bool record_is_set_to(const Operator& op, const Stack& arguments);
  Stack record_literal(const at::Tensor& real);
  Stack record_mode_change(const Operator& op, Stack arguments);
  void catch_up();
  void require(const c10::SymBool& condition);

  void on_assumption();
  void on_decision(const Expr& expr);
  void note_sharing(const Operator& op, const Stack& arguments);

  std::optional<c10::Scalar> symbolic_number(const at::Tensor& wrapped);
  std::optional<Argument> leaf_argument(const c10::IValue& value) override;
  Argument tensor_argument(const at::Tensor& tensor);
  Node* lift(const at::Tensor& real, bool literal);
  void bind(Node* node, const c10::IValue& result);
  void update_handles(const Operator& op, const at::Tensor& written);
  void take_examples(const Node& node, const c10::IValue& result);
  void note_sensitivity(const Operator& op, const Stack& arguments, const Stack& results);

  Host& host_;
  c10::ScalarType default_dtype_;

  std::shared_ptr<ExprPool> pool_;
  std::function<void()> outer_on_assumption_;
  std::function<std::optional<bool>()> outer_asserted_truth_;
  std::function<void(const Expr&)> outer_on_decision_;
  NumberNodes numbers_;
  ModeTracker modes_;
  SettingTracker settings_;
  Literals literals_;
  ShapeMemo memo_;

  Bindings bindings_;
  /// Each pair is here twice: under the real tensor and under the fake.
  ska::flat_hash_map<const c10::TensorImpl*, Twin> twins_;
  ska::flat_hash_map<const c10::TensorImpl*, std::pair<at::Tensor, c10::Scalar>> wrapped_;
  ska::flat_hash_map<const c10::TensorImpl*, std::shared_ptr<std::vector<at::Tensor>>> handles_;
  Node* last_lifted_ = nullptr;
  Node* last_input_ = nullptr;
  std::vector<Node*> input_sizes_;
  bool keeps_sizes_ = false;
  int subgraph_depth_ = 0;

  Sensitivity sensitivity_;
  /// By storage, the tensors for which a change of layout happened to make no copy.
  std::unordered_multimap<const c10::StorageImpl*, at::Tensor> uncopied_;
  ska::flat_hash_map<const c10::StorageImpl*, std::pair<at::Tensor, std::string_view>> read_only_;
  std::vector<at::Generator> unseeded_;
  std::vector<const Expr*> from_real_values_;  ///< The symbols whose examples are.
};

}  // namespace fxx
