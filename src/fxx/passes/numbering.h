// Value numbering across graphs and calls: values get one number if they are sure to be equal.
// It tells whether two recordings compute the same, whatever else they do, and in whatever order.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/hash.h>

#include <unordered_map>

#include "fxx/record/program.h"

namespace fxx {

class Numbering {
 public:
  using Number = uint32_t;
  using Parts = std::vector<Number>;

  Number of(std::string text);
  /// The node must outlive this.
  Number of(Parts parts, const Node* maker = nullptr);
  /// The earliest node at which two values part ways.
  Origin first_difference(Number a, Number b) const;

 private:
  struct Entry {
    const Parts* parts = nullptr;
    const Node* maker = nullptr;
  };

  std::unordered_map<std::string, Number> texts_;
  std::unordered_map<Parts, Number, c10::hash<Parts>> compounds_;
  std::vector<Entry> entries_;
};

/// Runs graphs on numbers, one after another on the same memory.
class AbstractMachine {
 public:
  using Number = Numbering::Number;
  struct Term {
    Number identity = 0;
    c10::SmallVector<size_t, 1> memory;  ///< The blocks that it may lie in.
    bool is_whole = false;               ///< Whether it is all of one block, as that was made.
  };

  /// One run of a graph.
  class Frame {
   public:
    Frame(AbstractMachine& machine, const Graph& graph,
          std::span<const Program::Dimension> dimensions);

    Term& operator[](const Node& node) { return terms_[node.id()]; }
    void run_through(const Node& last);
    /// The number for what an argument holds at this point.
    Number read(const Argument& argument);

   private:
    Term evaluate(const Node& node);
    Term call(const Node& node, const Operator* op);
    Term view(const Node& node, Number value);
    Term control_flow(const Node& node);
    std::optional<Number> size_number(const c10::Scalar& number);

    AbstractMachine& machine_;
    Numbering& numbering_;
    std::span<const Program::Dimension> dimensions_;
    std::vector<Term> terms_;
    const Node* position_;
  };

  explicit AbstractMachine(Numbering& numbering);

  Term new_tensor(Number contents);
  /// For the real tensor that feeds a placeholder.
  Term state(const Node& placeholder, const at::Tensor& tensor);
  Number read(const Term& term);
  /// Stands for the calls so far that have no result, other than checks.
  Number effects() const { return effects_; }

 private:
  /// Says whether the node enters or leaves a mode or a setting.
  bool follow_blocks(const Node& node, Frame& frame);

  Numbering& numbering_;
  std::vector<Number> memory_;
  std::unordered_map<const c10::StorageImpl*, size_t> storages_;
  std::map<std::string, std::vector<Number>>
      blocks_;  ///< The open ones, for each mode and setting.
  Number context_;
  Number generator_;
  Number effects_;
};

/// Whether a placeholder stands for a `torch.tensor(...)`, which each recording makes anew.
bool is_literal(const Node& placeholder);

}  // namespace fxx
