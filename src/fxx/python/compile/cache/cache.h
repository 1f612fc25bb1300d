// All that a compiled function has learned: its entries by the place where they begin, the places
// where it must break, and which numbers vary.
#pragma once

#include <deque>
#include <set>

#include "fxx/python/compile/cache/cache_entry.h"

namespace fxx::compile {

/// Where a segment begins: at the call, or after a break.
struct Site {
  /// After so many, a comparison of data is a break, and not a graph for each outcome.
  static constexpr size_t kMaxGuesses = 8;

  /// The one that was used last comes first. Calls on other threads hold their own references.
  std::vector<std::shared_ptr<const CacheEntry>> entries;
  size_t captures = 0;
};

/// A break that a capture noticed too late, in the middle of an instruction. The next capture
/// breaks before that instruction.
struct LateBreak {
  const ResumePoint* place;
  Refusal cause;
};

class Cache {
 public:
  explicit Cache(std::optional<bool> dynamic, std::optional<size_t> limit = {})
      : profile(dynamic), capture_limit(limit.value_or(32)) {}

  /// A null place stands for the call itself.
  Site& site_at(const ResumePoint* place);
  /// Recursion makes places without end.
  bool has_room_for(const ResumePoint* place);
  void add(const ResumePoint* start, const std::shared_ptr<CacheEntry>& entry);

  /// Says whether it is new.
  bool add(LateBreak late);
  bool may_break_at(py::handle code, int offset) const {
    return !late_offsets_.empty() && late_offsets_.contains({code.ptr(), offset});
  }
  const Refusal* late_break_at(const ResumePoint* place) const;

  /// These are for `report`. The first says whether the reason is new.
  bool note_eager_run(const std::string& reason);
  void note_recapture(std::string guard);
  /// The graph, guards, refusal, break, plans and subgraphs of each entry, oldest first; other
  /// reasons for running eagerly; other breaks; and the cause of each recapture.
  py::tuple report() const;
  void for_each_compiled(const std::function<void(py::handle)>& f) const;

  ResumePoints places;
  Profile profile;
  const size_t capture_limit;  ///< How often a site may be captured before it runs eagerly.
  size_t hits = 0;             ///< Calls whose segments all came from here.

 private:
  std::deque<Site> sites_;
  size_t entry_count_ = 0;
  std::vector<LateBreak> late_breaks_;
  std::set<std::pair<const PyObject*, int>> late_offsets_;
  std::vector<std::string> recaptures_;
  std::vector<std::string> eager_runs_;
};

/// A copy, as an `fxx.Graph`.
py::object graph_object(const Graph& graph);

}  // namespace fxx::compile
