// The plans of one functional program, each for one set of input sizes.
#pragma once

#include <list>
#include <mutex>

#include "fxx/plan/buffers.h"
#include "fxx/plan/plan.h"
#include "fxx/record/program.h"

namespace fxx {

/// Any number of threads may use one at once. State that the program does not update is constant.
class PlanCache {
 public:
  explicit PlanCache(Program program) : program_(std::move(program)) {}

  const Program& program() const { return program_; }
  /// Null if the call cannot run on native kernels. It throws if the inputs do not fit the program.
  std::shared_ptr<const plan::Plan> find(const Stack& inputs) const;
  Stack run(const plan::Plan& plan, const Stack& inputs) const;
  /// The steps of the plan that was used last, or why there is none.
  std::string describe() const;

 private:
  struct Entry {
    std::vector<int64_t> key;
    std::shared_ptr<const plan::Plan> plan;
    std::string obstacle;  ///< If there is no plan.
  };

  const Program program_;
  const size_t state_count_ = program_.state_count();

  mutable std::mutex plans_mutex_;
  mutable std::list<Entry> plans_;  ///< The one used last comes first.
  mutable plan::Weights weights_;

  mutable std::mutex idle_mutex_;
  mutable std::list<plan::Workspace> idle_;
};

}  // namespace fxx
