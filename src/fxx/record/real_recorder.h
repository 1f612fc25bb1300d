// Lets the dispatcher calls of this thread run on their real tensors, and writes them down as
// nodes.
//
// The graph is right for any inputs of which the program would learn the same. So the recorder
// follows which sizes may vary, which the data decides, and which tensors come from literals alone.
// It also notes what a run changes for good, and which nodes may fail, so that a failed run can be
// taken back.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "fxx/ir/graph.h"
#include "fxx/ir/refusal.h"
#include "fxx/record/data_dims.h"
#include "fxx/record/graph_builder.h"
#include "fxx/record/modes.h"
#include "fxx/record/operator_facts.h"
#include "fxx/record/settings.h"
#include "fxx/record/undo.h"

namespace fxx {

/// What a graph changes outside itself.
struct Mutations {
  /// The position of an input that it writes to, or a generator that it draws from.
  using Change = std::variant<size_t, at::Generator>;

  std::vector<Change> changes;
  size_t changes_before_failure = 0;  ///< How many of them a node that may fail can follow.
  std::optional<uint32_t> last_fallible;
  uint32_t first_change = 0;  ///< No node before this id changes anything.
  bool irreversible = false;  ///< Whether it has effects besides `changes`.
  bool changes_modes = false;
  bool speculates_on_data =
      false;  ///< Whether a speculation may fail for inputs of the same sizes.

  bool is_empty() const { return changes.empty() && !irreversible; }
  bool writes() const {
    return std::ranges::any_of(changes, [](const Change& change) { return change.index() == 0; });
  }
};

/// What the sizes and strides of a tensor depend on.
enum class Sizing : uint8_t {
  Fixed,
  Varying,  ///< The sizes of the graph's inputs, and the numbers among them.
  ByData,
};

class RealRecorder final : public GraphBuilder {
 public:
  /// A number that the graph computes or is given.
  struct Number {
    Node* node;  ///< Null once the host has given up.
    c10::Scalar value;
    bool from_data;
    bool is_likely_static;  ///< Whether the data is unlikely to change it all the same.
  };

  class Host {
   public:
    virtual ~Host() = default;
    /// Where the program is. The GIL may not be held.
    virtual Origin origin() = 0;
    /// The graph cannot be used. The call in question goes on, and the GIL may not be held.
    virtual void give_up(Reason reason, std::string_view subject) = 0;
    /// Runs an operator. A `foreign` one may run any code of the user's.
    virtual void run_operator(bool foreign, c10::function_ref<void()> run) = 0;
    /// The number that a symbolic argument, or a number in a tensor's guise, stands for.
    virtual std::optional<Number> unbox(const c10::IValue& value) = 0;
    /// The graph holds only for the sizes and numbers that its inputs have now.
    virtual void fix_sizes() = 0;
    /// Whether a custom operator has been seen to size its results by the data.
    virtual bool is_sized_by_data(const Operator& op) const = 0;
    /// Whether an error at this point needs more than to be raised to the program's caller.
    virtual bool would_notice_failure() = 0;
    /// Whether that is so because of a handler, rather than of effects that would be lost.
    virtual bool would_handle_failure() = 0;
    /// If so, a break beats a graph that is slow or holds for few calls.
    virtual bool may_break() const = 0;
    /// Whether a graph for each outcome that the data may have beats a break.
    virtual bool may_speculate_on_data() const = 0;
  };

  /// Whether the node of a number can fail on other inputs.
  enum class Failure : uint8_t {
    Impossible,
    Unlikely,  ///< It is not worth saving tensors for.
    Likely,
  };

  enum class CallPolicy : uint8_t {
    Record,
    Observe,  ///< Calls belong to one opaque node. Only their effects matter.
    Display,  ///< Calls will be made again after the graph has run.
    Ignore,
  };

  struct Input {
    at::Tensor tensor;               ///< Undefined for a number.
    std::optional<uint32_t> source;  ///< As it was declared. A constant has none.
  };

  /// If there is an `undo`, everything is saved there before it changes.
  RealRecorder(Graph& graph, Host& host, Undo* undo);
  ~RealRecorder() override;

  /// Pays another policy for as long as it lives.
  class CallPolicyGuard {
   public:
    CallPolicyGuard(RealRecorder& recorder, CallPolicy policy)
        : recorder_(recorder), before_(recorder.set_policy(policy)) {}
    CallPolicyGuard(const CallPolicyGuard&) = delete;
    CallPolicyGuard& operator=(const CallPolicyGuard&) = delete;
    ~CallPolicyGuard() { recorder_.set_policy(before_); }

   private:
    RealRecorder& recorder_;
    CallPolicy before_;
  };

  /// Lets all further calls pass.
  void stop() { stopped_ = true; }
  /// Likewise, and gives up the dispatch key.
  void close() {
    stop();
    stop_listening();
  }

  /// A tensor from outside the call, which becomes an input when a node first reads it.
  void declare(const at::Tensor& tensor, uint32_t source, Sizing sizing = Sizing::Fixed);
  bool knows(const at::Tensor& tensor) const;
  /// Whether it is from outside, and a node has read it.
  bool is_input(const at::Tensor& tensor) const;
  /// Whether it is from outside, and no node has changed it.
  bool is_as_declared(const at::Tensor& tensor) const;
  Sizing sizing_of(const at::Tensor& tensor) const;
  void set_sizing(const at::Tensor& tensor, Sizing sizing);
  /// Whether the data is unlikely to decide this size, whatever it does to the tensor's others.
  bool is_likely_static(const at::Tensor& tensor, int64_t dim) const;
  bool may_speculate_on_data() const { return host_.may_speculate_on_data(); }
  /// Whether no tensor from outside has a part in its values.
  bool is_literal(const at::Tensor& tensor) const;
  /// Whether a number that varies has a part in any such tensor.
  bool literals_vary() const { return literals_vary_; }
  /// How many calls have passed through the dispatcher.
  size_t call_count() const { return call_count_; }

  /// Records a call that did not pass through the dispatcher.
  void record(const Operator& op, const Stack& arguments, const at::Tensor& result);
  /// Records the node that stands for the calls just observed. The graph checks its results' sizes.
  void record_opaque(Target target, const Stack& arguments, const c10::IValue& result,
                     Sizing least = Sizing::Fixed);
  /// Records what `change` does to the settings. The graph is right only if all are put back.
  void record_settings(c10::function_ref<void()> change);
  /// Factories and `requires_grad_` set this flag without an operator.
  void follow_requires_grad(const at::Tensor& tensor);
  /// The next node, or the opaque one being observed, may fail. The run must then be taken back.
  void note_fallible(std::string_view subject);
  /// Likewise, but if the run can never be taken back, the caller may get the error as it is.
  void note_may_fail(std::string_view subject) {
    if (!is_committed_) note_fallible(subject);
  }
  /// The next check may fail for inputs of the same sizes.
  void note_speculation_on_data(std::string_view subject);
  /// The next node cannot run twice, and fails only for want of memory. Its errors and all later
  /// ones go to the caller as they are.
  /// The sizes of its results go unchecked, and count as fixed until `set_sizing` says otherwise.
  void commit(std::string_view subject);
  void note_irreversible() { mutations_.irreversible = true; }
  /// A call with these arguments may draw random numbers.
  void note_draw(c10::ArrayRef<c10::IValue> arguments);

  /// While it is set, an `item` that comes before any other operator throws, and its tensor is put
  /// there. That is how PyTorch's parser reads a tensor that stands where a number should.
  at::Tensor* parsed_scalar = nullptr;

  /// While it is set, arguments may be boxes for `Host::unbox`. Returns what it was.
  bool accept_boxes(bool accept) { return std::exchange(accepts_boxes_, accept); }
  Node* node_of(const at::Tensor& tensor);
  Node* number_input(uint32_t source, const c10::Scalar& example);
  /// Adds a node that gives a number.
  Node* compute(Target function, Arguments operands, const c10::Scalar& example, Failure failure);
  /// Adds one of the checks in operators.h.
  void speculate(const Operator& check, Arguments args);
  /// Returns the truth of a one-element tensor. The graph holds only while that stays the same.
  bool speculate_truth(const at::Tensor& condition);
  /// Likewise, while two tensors are not one. For other sizes an operator may return its argument.
  void speculate_distinct(const at::Tensor& a, const at::Tensor& b);
  /// Likewise, while a tensor and the results of `contiguous` and its like on it are not one.
  void speculate_unique(const at::Tensor& tensor);

  /// Makes a value a result of the graph, and returns its position.
  size_t output(Node* node);
  size_t output(const at::Tensor& tensor) { return output(node_of(tensor)); }
  /// Likewise, but the result keeps the values that the tensor has now.
  size_t output_as_it_is(const at::Tensor& tensor);
  /// Refuses any later write to a tensor's memory.
  void freeze(const at::Tensor& tensor);
  /// Ends the graph, without the nodes that nothing needs.
  void finish();

  const std::vector<Input>& inputs() const { return inputs_; }
  const Mutations& mutations() const { return mutations_; }
  const std::vector<const Node*>& sized_by_data() const { return sized_by_data_; }
  const std::vector<const Node*>& overridden() const { return overridden_; }
  uint32_t next_id() const { return graph_.id_limit(); }

 private:
  struct Binding {
    /// It keeps the address from being reused, without keeping the tensor alive.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> pin;
    Node* node = nullptr;
    Sizing sizing = Sizing::Fixed;
    DataDims data_dims;  ///< A guess, if it is sized by data.
    bool requires_grad = false;
    std::optional<uint32_t> source;
  };
  struct Shown {
    at::Tensor tensor;
    std::optional<size_t> output;
  };
  /// What the numbers among the arguments of a call mean for its results.
  struct Boxes {
    Stack arguments;  ///< As they came. Empty unless there is a box among them.
    bool any = false;
    bool from_data = false;
    Sizing sizing = Sizing::Fixed;
    c10::SmallVector<int64_t, 2> decided;  ///< The sizes among them that the data decides.
  };
  using Storage = const c10::StorageImpl*;

  /// Returns the policy that it paid until now.
  CallPolicy set_policy(CallPolicy policy);
  void on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) override;
  void record_call(const OperatorFacts& facts, Stack& stack, const Boxes& boxes,
                   c10::function_ref<void()> run);
  bool anticipate(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments, Sizing sizing,
                  const Boxes& boxes);
  void note_copy(const c10::IValue& result, Storage source, Node* original);
  bool is_sized_by_data(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments) const;
  void answer_call(const OperatorFacts& facts, bool literal, Sizing sizing);
  void run_recorded(const OperatorFacts& facts, bool fails_on_data, Sizing sizing,
                    c10::function_ref<void()> run);
  void observe_call(const OperatorFacts& facts, const Stack& stack, c10::function_ref<void()> run);
  void record_result(const OperatorFacts& facts, CallArguments call, const c10::IValue& result,
                     Sizing sizing, bool may_copy);
  DataDims data_dims(const at::Tensor& tensor) const;
  void follow_sizes(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
                    const Boxes& boxes, Sizing of_results);
  void note_data_dims(const OperatorFacts& facts, const c10::IValue& result);
  bool gives_literals(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments) const;
  bool has_few_counts(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments) const;
  void record_literal(const at::Tensor& tensor);
  void attempt(c10::function_ref<void()> work);

  void note_effects(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments);
  bool overlooks_unlikely_failure();
  void prepare_for_failure(std::string_view subject, bool can_take_back);
  void note_write(Storage storage, bool reversible);
  void note_values(c10::ArrayRef<c10::IValue> tensors, bool literal);

  void catch_up();
  void forget_modes();
  void on_append(const Node& node) override;
  std::optional<Argument> leaf_argument(const c10::IValue& value) override;
  Node* add_input(const Input& input);
  /// With `may_copy`, an argument among the results may be a new tensor for other inputs.
  void bind(Node* node, const c10::IValue& result, Sizing sizing, bool may_copy = false);

  // real_recorder_sizes.cpp
  Sizing sizing_of(c10::ArrayRef<c10::IValue> values) const;
  /// For results whose sizes only running the node can tell.
  void check_results(const c10::IValue& result, Sizing sizing);
  /// Puts plain numbers in the place of the boxes on the stack.
  Boxes unbox(const OperatorFacts& facts, Stack& stack);
  c10::IValue unboxed(const c10::IValue& value, bool is_size, Boxes& boxes);

  Host& host_;
  Undo* undo_;
  CallPolicy policy_ = CallPolicy::Record;
  bool stopped_ = false;
  bool fallible_ = false;               ///< Of the node that comes next.
  bool reads_sizes_from_data_ = false;  ///< Likewise.
  bool is_overridden_ = false;          ///< Likewise.
  bool is_commit_next_ = false;         ///< Likewise.
  bool has_few_counts_ = false;         ///< Likewise.
  std::optional<DataDimsGuess> guess_;  ///< Likewise, if it is sized by data.
  bool accepts_boxes_ = false;
  bool literals_vary_ = false;
  /// Whether other processes, or a `__torch_dispatch__`, have seen a call. Such calls come in
  /// numbers, so a break before each that may fail would leave no graph.
  bool is_committed_ = false;
  bool has_committed_call_ = false;  ///< Whether `commit` is why.
  size_t call_count_ = 0;
  std::optional<ModeTracker> modes_;
  std::unordered_map<const c10::FunctionSchema*, OperatorFacts> facts_;

  ska::flat_hash_map<const c10::TensorImpl*, Binding> bindings_;
  std::vector<Input> inputs_;
  Node* last_input_ = nullptr;
  Arguments outputs_;
  Mutations mutations_;
  std::vector<const Node*> sized_by_data_;
  std::vector<const Node*> overridden_;
  std::optional<SettingTracker> settings_;
  ska::flat_hash_set<const Node*> optional_;  ///< They are left out unless something reads them.

  /// The declared tensors whose memory has not been written to yet.
  ska::flat_hash_map<Storage, c10::SmallVector<at::Tensor, 1>> unwritten_;
  ska::flat_hash_set<Storage> outer_;
  ska::flat_hash_set<Storage> literals_;
  /// Copies that would be views for other sizes, with the memory that they would share.
  ska::flat_hash_map<Storage, Storage> copies_;
  /// Each such copy and its original, which would be one tensor.
  std::vector<std::pair<Node*, Node*>> twins_;
  ska::flat_hash_map<Storage, std::vector<Shown>> shown_;
};

}  // namespace fxx
