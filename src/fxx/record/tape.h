// Lets the dispatcher calls of this thread run on their real tensors, and writes them down as
// nodes.
//
// The graph is right for inputs with the same sizes, strides and dtypes, as long as the program
// learned nothing else about them. So the tape follows which sizes the data decides, and which
// tensors come from literals alone. It also notes what a run changes for good, and which nodes may
// fail, so that a failed run can be taken back.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "fxx/ir/graph.h"
#include "fxx/ir/refusal.h"
#include "fxx/record/call_arguments.h"
#include "fxx/record/listener.h"
#include "fxx/record/modes.h"
#include "fxx/record/operator_facts.h"
#include "fxx/record/undo.h"

namespace fxx {

/// What a graph changes outside itself.
struct Footprint {
  /// The position of an input that it writes to, or a generator that it draws from.
  using Change = std::variant<size_t, at::Generator>;

  std::vector<Change> changes;
  size_t changes_before_failure = 0;  ///< How many of them a node that may fail can follow.
  std::optional<uint32_t> last_fallible;
  bool irreversible = false;  ///< Whether it has effects besides `changes`.
  bool changes_modes = false;
};

class Tape final : private Listener {
 public:
  class Host {
   public:
    virtual ~Host() = default;
    /// The graph cannot be used. The call in question goes on, and the GIL may not be held.
    virtual void give_up(Reason reason, std::string_view subject) = 0;
    /// Runs an operator. A `foreign` one may run any code of the user's.
    virtual void run_operator(bool foreign, c10::function_ref<void()> run) = 0;
  };

  enum class Attention : uint8_t {
    Record,
    Observe,  ///< Calls belong to one opaque node. Only their effects matter.
    Display,  ///< Calls will be made again after the graph has run.
    Ignore,
  };

  struct Input {
    at::Tensor tensor;
    std::optional<uint32_t> source;  ///< As it was declared. A constant has none.
  };

  /// If there is an `undo`, everything is saved there before it changes.
  Tape(Graph& graph, Host& host, Undo* undo);

  /// Returns the attention that it paid until now.
  Attention attend(Attention attention);
  /// Lets all further calls pass.
  void stop() { stopped_ = true; }
  /// Likewise, and gives up the dispatch key. Guards of keys that began later must have ended.
  void close() {
    stop();
    stop_listening();
  }

  /// A tensor from outside the call, which becomes an input when a node first reads it.
  void declare(const at::Tensor& tensor, uint32_t source);
  bool knows(const at::Tensor& tensor) const;
  bool is_sized_by_data(const at::Tensor& tensor) const;
  /// Whether its values are the same on every call.
  bool is_literal(const at::Tensor& tensor) const;
  /// How many calls have passed through the dispatcher.
  size_t call_count() const { return call_count_; }

  /// Records a call that did not pass through the dispatcher.
  void record(const Operator& op, const Stack& arguments, const at::Tensor& result);
  /// Records the node that stands for the calls just observed. The graph checks its results' sizes.
  void record_opaque(Target target, const Stack& arguments, const c10::IValue& result);
  /// Factories and `requires_grad_` set this flag without an operator.
  void follow_requires_grad(const at::Tensor& tensor);
  /// The opaque node being observed may fail from here on.
  void note_fallible(std::string_view subject);
  void note_irreversible() { footprint_.irreversible = true; }

  /// Makes a tensor a result of the graph, and returns its position.
  size_t output(const at::Tensor& tensor);
  /// Likewise, but the result keeps the values that the tensor has now.
  size_t output_as_it_is(const at::Tensor& tensor);
  /// Refuses any later write to a tensor's memory.
  void freeze(const at::Tensor& tensor);
  /// Ends the graph, without the nodes that nothing needs.
  void finish();

  const std::vector<Input>& inputs() const { return inputs_; }
  const Footprint& footprint() const { return footprint_; }

 private:
  struct Binding {
    /// It keeps the address from being reused, without keeping the tensor alive.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> pin;
    Node* node = nullptr;
    bool sized_by_data = false;
    bool requires_grad = false;
    std::optional<uint32_t> source;
  };
  struct Shown {
    at::Tensor tensor;
    std::optional<size_t> output;
  };
  using Storage = const c10::StorageImpl*;

  void on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) override;
  void record_call(const OperatorFacts& facts, Stack& stack, c10::function_ref<void()> run);
  void observe_call(const OperatorFacts& facts, const Stack& stack, c10::function_ref<void()> run);
  void record_result(const OperatorFacts& facts, CallArguments call, const c10::IValue& result,
                     bool sized_by_data);
  void record_literal(const at::Tensor& tensor);
  void attempt(c10::function_ref<void()> work);

  void note_effects(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments);
  void note_write(const at::Tensor& tensor, bool reversible);
  void note_draw(c10::ArrayRef<c10::IValue> arguments);
  void note_values(c10::ArrayRef<c10::IValue> tensors, bool literal);

  void follow_modes();
  void forget_modes();
  Node* append(Target target, Arguments args, Keywords kwargs = {});
  Argument argument(const c10::IValue& value);
  Node* node_of(const at::Tensor& tensor);
  Node* add_input(const Input& input);
  void bind(Node* node, const c10::IValue& result, bool sized_by_data);
  void check_sizes(const c10::IValue& result);

  Graph& graph_;
  Host& host_;
  Undo* undo_;
  Attention attention_ = Attention::Record;
  bool stopped_ = false;
  bool fallible_ = false;  ///< Of the node that comes next.
  size_t call_count_ = 0;
  std::optional<ModeTracker> modes_;
  std::unordered_map<const c10::FunctionSchema*, OperatorFacts> facts_;

  ska::flat_hash_map<const c10::TensorImpl*, Binding> bindings_;
  std::vector<Input> inputs_;
  Node* last_input_ = nullptr;
  Arguments outputs_;
  Footprint footprint_;

  /// The declared tensors whose memory has not been written to yet.
  ska::flat_hash_map<Storage, c10::SmallVector<at::Tensor, 1>> unwritten_;
  ska::flat_hash_set<Storage> outer_;
  ska::flat_hash_set<Storage> literals_;
  ska::flat_hash_map<Storage, std::vector<Shown>> shown_;
};

}  // namespace fxx
