// What both recorders share: how a call of this thread becomes a node that knows its source line.
#pragma once

#include <ATen/core/function_schema.h>
#include <c10/util/FunctionRef.h>

#include "fxx/ir/graph.h"
#include "fxx/record/listener.h"

namespace fxx {

struct CallArguments {
  Arguments args;
  Keywords kwargs;
};

/// Spells a boxed call as a node does (see graph.h). `convert` gives the argument for a value.
CallArguments spell_call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values,
                         c10::function_ref<Argument(const c10::IValue&)> convert);

/// Calls `f` on each tensor that the call may write to.
void for_each_written(const Operator& op, c10::ArrayRef<c10::IValue> values,
                      c10::function_ref<void(const at::Tensor&)> f);

class GraphBuilder : protected Listener {
 public:
  Graph& graph() { return graph_; }
  /// How a node would name `value`. It adds what nodes that takes.
  Argument argument(const c10::IValue& value);

 protected:
  explicit GraphBuilder(Graph& graph) : graph_(graph) {}

  /// Nothing for a constant, a list or a tuple.
  virtual std::optional<Argument> leaf_argument(const c10::IValue& value) = 0;

  Arguments spell(c10::ArrayRef<c10::IValue> values);
  /// The same as the schema spells them, without those that have their defaults.
  CallArguments spell(const Operator& op, c10::ArrayRef<c10::IValue> values);
  Node* append(Target target, Arguments args, Keywords kwargs = {});
  /// Adds a node for each item of the list or the tuple that `node` gives.
  void unpack(Node* node, const c10::IValue& items,
              c10::function_ref<void(Node*, const c10::IValue&)> bind);

  Graph& graph_;
  Origin origin_;  ///< Of the call being recorded.

 private:
  virtual void on_append(const Node& /*node*/) {}
};

}  // namespace fxx
