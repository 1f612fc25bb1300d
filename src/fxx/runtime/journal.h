// A decoding step writes a few elements of a large cache, and may fail later. To take that back, it
// is enough to save those elements just before each write.
#pragma once

#include "fxx/interpreter/executor.h"
#include "fxx/record/program.h"
#include "fxx/record/undo.h"

namespace fxx {

class Journal {
 public:
  explicit Journal(const Program& program);

  /// Whether it sees all writes through this input, which then need not be saved whole.
  bool covers(size_t input) const { return covered_[input]; }
  /// What must run before `node`, if anything.
  std::optional<Executor::Stage> stage_before(const Node& node) const;

  /// While it lives, the stages that this thread runs save into `undo`.
  class Scope {
   public:
    explicit Scope(Undo& undo);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Undo* outer_;
  };

 private:
  std::vector<bool> covered_;
  std::vector<bool> is_logged_;  ///< By id.
};

}  // namespace fxx
