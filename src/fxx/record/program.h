// What every front end gives: a graph with its inputs and effects, and with nothing that belongs
// to the language it was written in.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "fxx/ir/graph.h"
#include "fxx/shape/range.h"

namespace fxx {

/// Something that the model asked about its call. The graph holds only for the answer that it got.
struct Condition {
  enum class Kind : uint8_t {
    GradMode,
    InferenceMode,
    DefaultDtype,
    Setting,       ///< The subject is its name.
    RequiresGrad,  ///< The subjects are the names of placeholders, which have the answers.
    SameTensor,    ///< The subjects are the names of two placeholders.
    IsLeaf,        ///< The subject is the name of a placeholder.
    Attribute,     ///< The subjects are a placeholder's name, the attribute's, and its `repr`.
    Size,          ///< The subjects are a formula, as `size_formula.h` describes.
  };

  Kind kind;
  int64_t answer = 0;
  std::vector<std::string> subjects;
  std::string line;  ///< Where the model first asked.

  bool asks_same(const Condition& other) const {
    return kind == other.kind && subjects == other.subjects;
  }
};

/// What a recording depended on, besides the sizes, dtypes and devices of its inputs.
struct Sensitivity {
  bool strides = false;
  bool autocast = false;

  void include(const Sensitivity& other) {
    strides |= other.strides;
    autocast |= other.autocast;
  }
};

enum class InputKind : uint8_t { Parameter, Buffer, Constant, User };

struct Program {
  struct Input {
    InputKind kind;
    std::string path;  ///< Of state in the module, or of a leaf among the arguments.
    bool persistent;   ///< Whether it is in `state_dict()`.
    const Node* placeholder;
    std::optional<Argument> fixed;  ///< The value that it must have, if it may not vary.
  };
  /// A result that is the new value of an input.
  struct Update {
    size_t input;
    bool in_place;  ///< Otherwise the module holds another tensor from then on.
  };
  /// A symbol among the sizes of the inputs, and the values that a call may give it.
  struct Dimension {
    c10::SymInt symbol;
    int64_t min = 0;
    int64_t max = std::numeric_limits<int64_t>::max();
    bool admits_small = false;  ///< Whether 0 and 1 pass all the same, as PyTorch lets them.
  };
  /// What went into a call of a submodule, and what came out.
  struct SubmoduleCall {
    std::shared_ptr<const ModuleCall> module;
    const Node* after;  ///< The node before it. Null if that is not known.
    Arguments inputs;
    Arguments outputs;
    /// If so, those are all leaves of its arguments and its result. Otherwise they are the tensors.
    bool preserved = false;
  };
  /// The model gave a buffer another tensor.
  struct Assignment {
    size_t input;
    const Node* value;
    const Node* after;
    std::shared_ptr<const ModuleCall> module;
    size_t calls_before;
  };

  /// It returns one value for each update, and then the leaves of the model's result.
  std::shared_ptr<const Graph> graph;
  std::vector<Input> inputs;  ///< State comes first.
  std::vector<Update> updates;
  std::vector<Dimension> dimensions;

  std::vector<std::string> modules;  ///< The paths of the submodules, parents first.
  std::vector<SubmoduleCall> calls;  ///< In the order in which they began.
  std::vector<Assignment> assignments;

  Sensitivity sensitivity;
  std::vector<Condition> conditions;
  /// Programs with the same inputs, for calls that do not meet the conditions but meet theirs.
  std::vector<Program> alternatives;
  /// By id, the nodes whose sizes or dtype the model read. Empty if that is not known.
  std::vector<bool> measured;
  /// In a graph without shapes, the calls whose results' sizes depend on values.
  std::vector<const Node*> sized_by_data;
  /// Likewise, those that the `__torch_dispatch__` of an argument handles.
  std::vector<const Node*> overridden;
  std::optional<bool> training;

  /// The program that takes each placeholder of a graph as an argument, and assumes nothing.
  static Program of(std::shared_ptr<const Graph> graph);

  size_t state_count() const;

  /// The same program, without its alternatives, on a graph that was made from this one. `value`
  /// gives what has taken the place of a node, or None, and `position` the last node that came from
  /// it or before it.
  Program moved_to(std::shared_ptr<const Graph> other,
                   c10::function_ref<Argument(const Node&)> value,
                   c10::function_ref<const Node*(const Node&)> position) const;
};

/// Whether a call leaves the module with another tensor than it had.
inline bool rebinds_state(const Program& program) {
  return !std::ranges::all_of(program.updates, &Program::Update::in_place);
}

/// The range for a dimension's symbol. It has at least two values, or there would be no symbol.
inline Range range_of(const Program::Dimension& dimension) {
  const auto low = static_cast<double>(dimension.admits_small ? 0 : dimension.min);
  return {low, std::max(static_cast<double>(dimension.max), low + 1)};
}

}  // namespace fxx
