// The symbols for what `dynamic_shapes` lets vary, and whether the model keeps to its word.
#pragma once

#include "fxx/python/cpython/python.h"
#include "fxx/record/program.h"
#include "fxx/shape/expr.h"

namespace fxx {

class Dimensions {
 public:
  explicit Dimensions(std::shared_ptr<ExprPool> pool) : pool_(std::move(pool)) {}

  /// The sizes of a tensor, or the one value of an integer. None if `annotation` keeps all static.
  Sizes declare(py::handle annotation, py::handle leaf, const std::string& path);
  /// Refuses if what has been assumed goes against a declaration. An operator may narrow a range
  /// in silence, since it would reject the same sizes in the model.
  void review(bool by_program);

  std::vector<Program::Dimension> declared() const;

 private:
  struct Entry {
    Program::Dimension declared;
    const Expr* symbol;
    std::string where;
    bool must_vary;
    Range promised;  ///< The bounds that the user wrote.
  };
  c10::SymInt declare_one(py::handle axis, int64_t example, const std::string& where);

  std::shared_ptr<ExprPool> pool_;
  std::vector<Entry> entries_;
};

}  // namespace fxx
