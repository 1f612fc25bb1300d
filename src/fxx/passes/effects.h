// What a call does besides computing its result, and which values may share memory.
//
// One operation has many spellings (`a + b`, `torch.add`, `a.add`, `aten.add.Tensor`), so facts are
// kept by bare name, and come from ATen's schemas where those can tell.
#pragma once

#include <functional>
#include <unordered_map>

#include "fxx/ir/graph.h"

namespace fxx {

struct Effects {
  enum class Result : uint8_t {
    Alias,      ///< It may share memory with an input.
    Fresh,      ///< A new tensor.
    Immutable,  ///< A number, a size, a dtype or the like.
  };
  Result result = Result::Alias;
  bool known = false;   ///< If not, it may do anything, although `writes` and the rest are false.
  bool writes = false;  ///< To an argument.
  bool random = false;
  bool ordered = false;  ///< It checks something, or changes state that is no argument.

  bool must_run() const { return writes || random || ordered; }
  bool is_pure() const { return known && !must_run(); }
};

/// The bare name of what a node calls, such as `add`. Empty for modules and users' functions.
std::string_view operation_of(const Node& node);
Effects effects_of_operation(std::string_view name);
/// The inputs that a node which `writes` may write to.
std::vector<const Node*> written_by(const Node& node);
/// Whether a node enters or leaves a block of grad mode or autocast.
bool changes_mode(const Node& node);

class EffectAnalysis {
 public:
  using OfModule = std::function<Effects(const Node& call_module)>;
  using Visit = c10::function_ref<bool(const Node&)>;

  explicit EffectAnalysis(OfModule of_module = [](const Node&) { return Effects(); })
      : of_module_(std::move(of_module)) {}

  Effects of(const Node& node);

  /// Whether `visit` holds for one of `seeds` or for a node that may share memory with one. The
  /// search stays out of `barrier`. Different inputs and attributes are taken to be unrelated.
  bool any_alias(std::vector<const Node*> seeds, Visit visit, const Node* barrier = nullptr);
  /// By id, the nodes whose memory something may write to.
  std::vector<bool> written_nodes(const Graph& graph, bool unknown_calls_write);

 private:
  Effects of_target(const Node& node);

  OfModule of_module_;
  std::unordered_map<Target, Effects> by_target_;
};

/// Whether a node's value comes from outside the graph, and outlives the call.
inline bool is_outer(const Node& node) {
  return node.opcode() == Opcode::Placeholder || node.opcode() == Opcode::GetAttr;
}

/// Whether anything but the users of `assignment`, a call such as `iadd(a, b)`, could tell that it
/// changed `a` in place: the caller, the module's state, or a later reader of an alias.
bool is_write_observable(const Graph& graph, const Node& assignment, EffectAnalysis& effects);

}  // namespace fxx
