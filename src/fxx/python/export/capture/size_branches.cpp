// Finds sizes that lead a model the other way at each of its branches, and records it with those.
#include <set>

#include "fxx/python/export/capture/recording.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

/// Each takes as long as an export. Calls that need one more are turned away.
constexpr size_t kMostWays = 8;

/// A value for each dynamic dimension.
using Point = std::vector<int64_t>;

/// Evaluates the expressions of one recording at any point.
class SizeSpace {
 public:
  explicit SizeSpace(const Recording& recording)
      : recording_(recording), dimensions_(recording.program.flat.dimensions) {
    for (const Program::Dimension& dimension : dimensions_) {
      symbols_.push_back(original_expr_of(dimension.symbol));
      example_.push_back(symbols_.back()->example.value_or(0).toLong());
    }
  }

  bool takes_same_way(const Point& point) const {
    return std::ranges::all_of(recording_.branches, [&](const SizeBranch& branch) {
      return truth(*Symbolic::of(branch.question).original(), point) == branch.answer;
    });
  }

  /// A point within the declared ranges that reaches the branch, and gets the other answer.
  std::optional<Point> find_other_way(const SizeBranch& branch) const {
    const Symbolic& question = Symbolic::of(branch.question);
    const std::vector<const Expr*>& checks = question.pool()->history();
    std::optional<std::pair<Oddness, Point>> best;
    for (const Point& point : candidates(*question.original())) {
      if (truth(*question.original(), point) != !branch.answer) continue;
      const auto fails = [&](const Expr* check) { return truth(*check, point) == false; };
      const auto first = std::ranges::find_if(checks, fails);
      if (std::cmp_less(first - checks.begin(), branch.position)) continue;
      const Oddness odd = oddness(point, std::count_if(first, checks.end(), fails));
      if (!best || odd < best->first) best = {odd, point};
    }
    return best ? std::optional(best->second) : std::nullopt;
  }

 private:
  /// A recording holds for more sizes if its own are not special. What operators have needed on one
  /// way they are likely to need on the other, so equal sizes should stay so, and others apart.
  using Oddness = std::array<int64_t, 6>;

  Oddness oddness(const Point& point, int64_t failed_checks) const {
    int64_t parted = 0;
    int64_t joined = 0;
    int64_t distance = 0;
    for (size_t i = 0; i < point.size(); ++i) {
      distance += std::abs(point[i] - example_[i]);
      for (size_t j = 0; j < i; ++j) {
        const bool were_equal = example_[i] == example_[j];
        if ((point[i] == point[j]) != were_equal) ++(were_equal ? parted : joined);
      }
    }
    using std::ranges::count;
    return {count(point, 0) > 0 ? 1 : 0, failed_checks, parted, count(point, 1), joined, distance};
  }

  /// Nothing if data decides it, or its arithmetic fails.
  std::optional<bool> truth(const Expr& condition, const Point& point) const try {
    bool is_decided = true;
    const c10::Scalar value = condition.value([&](const Expr* symbol) {
      const size_t i = std::ranges::find(symbols_, symbol) - symbols_.begin();
      is_decided = is_decided && i < point.size();
      return i < point.size() ? c10::Scalar(point[i]) : symbol->typical;
    });
    return is_decided ? std::optional(value.toBool()) : std::nullopt;
  } catch (const c10::Error&) {
    return std::nullopt;
  }

  /// Small numbers, those near the sizes and the constants at hand, and powers of two.
  std::set<int64_t> likely_values(const Expr& question) const {
    constexpr int64_t kNear = 16;
    constexpr int64_t kLargest = int64_t{1} << 40;
    std::set<int64_t> centres(example_.begin(), example_.end());
    centres.insert(kNear);
    for (const Program::Dimension& dimension : dimensions_)
      centres.insert({dimension.min, std::min(dimension.max, kLargest)});
    for (std::vector<const Expr*> pending = {&question}; !pending.empty();) {
      const Expr* part = pending.back();
      pending.pop_back();
      if (part == nullptr) continue;
      pending.insert(pending.end(), {part->a, part->b});
      if (part->constant && std::abs(part->constant->toDouble()) < kLargest)
        centres.insert(static_cast<int64_t>(std::abs(part->constant->toDouble())));
    }
    std::set<int64_t> values;
    for (int64_t power = kNear; power < kLargest; power *= 2) values.insert(power);
    for (const int64_t centre : centres) {
      for (int64_t offset = -kNear; offset <= kNear; ++offset) values.insert(centre + offset);
    }
    return values;
  }

  /// Each moves one symbol of the question, or all of them. Those that were equal may go along.
  std::vector<Point> candidates(const Expr& question) const {
    std::vector<const Expr*> asked;
    question.collect_symbols(asked);
    std::set<std::vector<size_t>> groups;
    std::vector<size_t> all;
    for (size_t i = 0; i < symbols_.size(); ++i) {
      if (std::ranges::count(asked, symbols_[i]) == 0) continue;
      std::vector<size_t> equal;
      for (size_t j = 0; j < symbols_.size(); ++j) {
        if (example_[j] == example_[i]) equal.push_back(j);
      }
      all.insert(all.end(), equal.begin(), equal.end());
      groups.insert({{i}, equal});
    }
    groups.insert(all);
    std::vector<Point> points;
    for (const int64_t value : likely_values(question)) {
      const auto admits = [&](size_t i) {
        return dimensions_[i].min <= value && value <= dimensions_[i].max;
      };
      for (const std::vector<size_t>& group : groups) {
        if (!std::ranges::all_of(group, admits)) continue;
        Point& point = points.emplace_back(example_);
        for (const size_t i : group) point[i] = value;
      }
    }
    return points;
  }

  const Recording& recording_;
  const std::vector<Program::Dimension>& dimensions_;
  std::vector<const Expr*> symbols_;
  Point example_;
};

class WayFinder {
 public:
  WayFinder(ExportJob& job, const Scenario& scenario, Recording first)
      : job_(job), scenario_(scenario) {
    ways_.push_back(record_other_answers(job, scenario, std::move(first)));
  }

  std::vector<Recording> finish() && {
    // NOLINTNEXTLINE(modernize-loop-convert): it grows as it is walked.
    for (size_t way = 0; way < ways_.size(); ++way) {
      for (const Recording& recording : ways_[way]) {
        for (const SizeBranch& branch : recording.branches) explore(recording, branch);
      }
    }
    std::vector<Recording> all;
    for (std::vector<Recording>& way : ways_) std::ranges::move(way, std::back_inserter(all));
    // The graph checks its sizes anyway, and then no call needs to choose.
    for (Recording& recording : std::span(all).first(ways_.size() == 1 ? all.size() : 0)) {
      std::erase_if(recording.program.flat.conditions,
                    [](const Condition& c) { return c.kind == Condition::Kind::Size; });
    }
    return all;
  }

 private:
  bool is_served(const Point& point) const {
    return std::ranges::any_of(ways_, [&](const std::vector<Recording>& way) {
      return std::ranges::all_of(way,
                                 [&](auto& it) { return SizeSpace(it).takes_same_way(point); });
    });
  }

  void explore(const Recording& recording, const SizeBranch& branch) {
    const std::optional<Point> point = SizeSpace(recording).find_other_way(branch);
    if (point && is_served(*point)) return;
    std::optional<py::error_already_set> failure;
    if (point && tried_.size() + 1 < kMostWays && tried_.insert(*point).second) {
      Scenario other = scenario_;
      other.sizes = *point;
      try {
        if (std::optional<Recording> made = record_alternative(job_, other, ways_[0][0]))
          return ways_.push_back(record_other_answers(job_, other, std::move(*made)));
      } catch (const py::error_already_set& error) {
        if (is_interrupt(error)) throw;
        failure = error;
      }
    }
    if (!branch.objection) return;
    raise_refusal(
        *branch.objection, failure ? &*failure : nullptr,
        branch.suggested_fixes.empty() ? "" : "\nSuggested fixes:" + branch.suggested_fixes);
  }

  ExportJob& job_;
  const Scenario& scenario_;
  std::deque<std::vector<Recording>> ways_;
  std::set<Point> tried_;
};

}  // namespace

std::vector<Recording> record_all_ways(ExportJob& job, const Scenario& scenario, Recording first) {
  return WayFinder(job, scenario, std::move(first)).finish();
}

}  // namespace fxx
