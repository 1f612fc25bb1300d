// The symbols for what `dynamic_shapes` lets vary, and whether the model keeps to its word.
#pragma once

#include "fxx/ir/refusal.h"
#include "fxx/python/cpython/python.h"
#include "fxx/record/program.h"
#include "fxx/shape/expr.h"

namespace fxx {

class Dimensions {
 public:
  /// If there are `examples`, one for each symbol, they take the place of the user's.
  Dimensions(std::shared_ptr<ExprPool> pool, std::vector<int64_t> examples)
      : pool_(std::move(pool)), examples_(std::move(examples)) {}

  /// The sizes of a tensor, or the one value of an integer. None if `annotation` keeps all static.
  Sizes declare(py::handle annotation, py::handle leaf, const std::string& path);
  /// Objects, once for each, if what has been assumed goes against a declaration. An operator may
  /// narrow a range in silence, since it would reject the same sizes in the model.
  void review(bool by_program, c10::function_ref<void(Reason, std::string_view)> object);
  /// Accepts what a branch has assumed, since another graph will serve the other sizes.
  void follow_branch();
  /// A line of code for each `Dim` with a name that it has objected to.
  std::string suggested_fixes() const;

  std::vector<Program::Dimension> declared() const;

 private:
  struct Entry {
    void promise_only(Range now);

    Program::Dimension declared;
    const Expr* symbol;
    int64_t given;  ///< Its value in the user's example.
    std::string where;
    bool must_vary;
    Range promised;  ///< The bounds that the user wrote.
    bool is_named;
    std::string fix;  ///< What to write instead, as far as it is known by now.
  };
  c10::SymInt declare_one(py::handle axis, int64_t example, const std::string& where);

  std::shared_ptr<ExprPool> pool_;
  std::vector<int64_t> examples_;
  std::vector<Entry> entries_;
};

}  // namespace fxx
