// Watches one run of a region on eager's kernels, and so learns the sizes, strides and aliasing
// that eager gives its values. No shape rule is involved, and every check on sizes has passed.
//
// Given an earlier run with other sizes, it leaves open each value that differs between the two.
// The plan really runs the calls that read such a value, and checks those results that were the
// same.
#pragma once

#include "fxx/record/program.h"

namespace fxx::plan {

/// A region for one set of input layouts, some of which may be open.
struct Specialization {
  /// Functional, with the region's inputs and with a value for each node but the open ones. It
  /// returns the `bases`.
  Program program;
  /// Nodes of the region that give a new tensor or a number, as far as its results need them.
  std::vector<Node*> bases;
  /// The calls that take its results from those and from its inputs, and then its output node.
  std::vector<const Node*> views;
  /// The program's calls that stand for a write to their first argument.
  std::vector<const Node*> in_place;
  bool writes_inputs = false;  ///< If so, the program still has those writes.
};

class Observation {
 public:
  /// What each node has given, by id.
  using Values = std::vector<Value>;

  Observation(const Graph& region, const Stack& inputs, const Values* earlier = nullptr);

  void note(const Node& node, const Stack& results);
  /// By position.
  const std::vector<bool>& open_inputs() const { return open_inputs_; }
  const Values& values() const { return values_; }
  /// Throws `c10::Error`, with the reason, if no plan could take the place of the run.
  Specialization finish() &&;

 private:
  struct Seen {
    Argument copy;
    /// These keep the addresses of its storages from being reused, but not their memory.
    c10::SmallVector<c10::weak_intrusive_ptr<c10::StorageImpl>, 1> storages;
    bool is_view = false;
    bool has_view = false;
    bool is_open = false;
  };

  void note_value(const Node& node, const c10::IValue& value);
  void note_number(const Node& node, const c10::IValue& number);
  void note_call(const Node& node, const c10::IValue& result);
  void note_bookkeeping(const Node& node);
  void note_write(const Node& node);
  bool share_memory(const Node& a, const Node& b) const;
  bool reads_open(const Node& node) const;
  Node* copy_of(const Node& node);

  const Graph& region_;
  const Values* earlier_;
  Values values_;
  std::vector<bool> open_inputs_;
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  std::vector<Seen> seen_;  ///< By id.
  int64_t activation_bytes_ = 0;
  std::string obstacle_;
  Specialization made_;
};

}  // namespace fxx::plan
