// Elementwise work on one shape, before it is laid out as a task.
#pragma once

#include "fxx/plan/buffers.h"

namespace fxx::plan {

using kernels::Op;

struct Fusion {
  struct Term {
    Op op;
    bool per_row = false;
    std::array<int16_t, 3> operands{};
    double constant = 0;
    at::Tensor tensor;  ///< That it loads or stores, or the first row of a table.
  };

  /// The term that stores into the buffer of `tensor`, if any.
  const Term* store_into(const at::Tensor& tensor) const;
  bool sums_into(const at::Tensor& tensor) const;
  /// An operand of a term, before any rounding to `dtype`.
  const Term& operand(const Term& term, size_t index, c10::ScalarType dtype) const;
  /// The sizes of a value with one number for each row.
  Dims row_sizes() const;
  void append(const Fusion& other);

  const Node* node;  ///< The latest.
  Dims sizes;
  std::optional<int64_t> axis;  ///< Along which the rows run, if it works on whole ones.
  bool is_double;
  std::vector<Term> terms;
};

/// The step for the stores that are `wanted`, by buffer, and what they need. Nothing if none is.
std::optional<Step> assemble(const Fusion& fusion, const std::vector<bool>& wanted,
                             Buffers& buffers);

/// Gives each instruction a register that no later one needs.
void assign_registers(kernels::Elementwise& task);

/// A term of a fusion, to write formulas with. A number in a formula becomes a constant.
class Formula {
 public:
  Formula(Fusion& fusion, Fusion::Term term);
  /// The value of `tensor`, broadcast. What the fusion itself computes is not read from memory.
  static Formula load(Fusion& fusion, const at::Tensor& tensor, bool per_row);
  static Formula constant(Fusion& fusion, double number);

  /// The rows of a dense `table` that this names, with its one number for each row.
  Formula gather(const at::Tensor& table) const;
  /// To a float of 16 bits. Any other dtype leaves it as it is.
  Formula rounded(c10::ScalarType dtype) const;
  void store(const at::Tensor& tensor) const;
  /// Stores the sum of all rows times `scale`. Only a later fusion can read that.
  void store_sum(const at::Tensor& tensor, double scale) const;
  int16_t index() const { return index_; }  ///< Of its term.
  Formula number(double value) const { return constant(*fusion_, value); }

  template <class... Others>
  Formula operator()(Op op, const Others&... others) const {
    return apply(op, {*this, lift(others)...});
  }
  Formula operator+(const auto& other) const { return (*this)(Op::Add, other); }
  Formula operator-(const auto& other) const { return (*this)(Op::Sub, other); }
  Formula operator*(const auto& other) const { return (*this)(Op::Mul, other); }
  Formula operator/(const auto& other) const { return (*this)(Op::Div, other); }

 private:
  Formula(Fusion& fusion, int16_t index) : fusion_(&fusion), index_(index) {}
  static Formula lift(const Formula& other) { return other; }
  Formula lift(double value) const { return number(value); }
  const Fusion::Term& term() const { return fusion_->terms[index_]; }
  Formula apply(Op op, std::initializer_list<Formula> operands) const;
  Formula spread() const;

  Fusion* fusion_;
  int16_t index_;
};

}  // namespace fxx::plan
