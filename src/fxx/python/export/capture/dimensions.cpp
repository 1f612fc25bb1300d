#include "fxx/python/export/capture/dimensions.h"

#include <pybind11/stl.h>

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/pytree.h"
#include "fxx/python/convert/values.h"
#include "fxx/record/program.h"
#include "fxx/shape/symbolic.h"

namespace fxx {

Sizes Dimensions::declare(py::handle annotation, py::handle leaf, const std::string& path) {
  if (annotation.is_none()) return {};
  const py::dict axes = hooks().axes_of(annotation, leaf, path);
  if (axes.empty()) return {};
  Sizes sizes = is_tensor(leaf) ? Sizes(as_tensor(leaf).sym_sizes()) : Sizes{leaf.cast<int64_t>()};
  for (const auto [index, axis] : axes) {
    const auto d = index.cast<size_t>();
    const std::string where =
        is_tensor(leaf) ? c10::str("dimension ", d, " of '", path, "'") : "'" + path + "'";
    sizes[d] = declare_one(axis, sizes[d].expect_int(), where);
  }
  return sizes;
}

c10::SymInt Dimensions::declare_one(py::handle axis, int64_t example, const std::string& where) {
  using Bound = std::optional<int64_t>;
  const auto [name, min, max, scale, offset, must_vary] =
      axis.cast<std::tuple<std::string, Bound, Bound, int64_t, int64_t, bool>>();
  const auto misfit = [&](const auto&... why) {
    return InputError(
        c10::str("dynamic_shapes does not fit ", where, ", which is ", example, ": ", why...));
  };
  const int64_t root = (example - offset) / scale;
  if ((root * scale) + offset != example)
    throw misfit("that is not ", scale, '*', name, " + ", offset);
  // No size is negative.
  const int64_t least =
      std::max(min.value_or(0), -evaluate(Builtin::FloorDiv, offset, scale).toLong());
  Program::Dimension declared{0, least, max.value_or(std::numeric_limits<int64_t>::max())};
  if (root < declared.min) throw misfit("its Dim has min=", declared.min);
  if (root > declared.max) throw misfit("its Dim has max=", declared.max);
  if (declared.min == declared.max) return example;

  auto entry = std::ranges::find_if(entries_, [&, &name = name](const Entry& e) {
    return !name.empty() && e.symbol->symbol == name;
  });
  if (entry == entries_.end()) {
    const Range range = range_of(declared);
    const int64_t value = examples_.empty() ? root : examples_.at(entries_.size());
    const Expr* symbol = pool_->symbol(NumberKind::Int, range, value, name);
    declared.symbol = Symbolic::scalar(pool_, symbol).toSymInt();
    const Range promised{min ? range.low : Range::kInfinity, max ? range.high : -Range::kInfinity};
    entry = entries_.insert(
        entry, {declared, symbol, root, where, must_vary && range.high > std::max(range.low, 1.0),
                promised, !name.empty()});
  } else if (entry->given != root) {
    throw misfit(entry->where, " has the same Dim, and makes ", name, ' ', entry->given);
  } else if (entry->declared.max != declared.max ||
             (min && entry->promised.low != static_cast<double>(least) && offset >= 0)) {
    throw misfit("two different Dims are named '", name, "'");
  }
  return (entry->declared.symbol * scale) + offset;
}

void Dimensions::review(bool by_program, c10::function_ref<void(Reason, std::string_view)> object) {
  for (Entry& entry : entries_) {
    const Range now = pool_->simplest(entry.symbol)->range;
    const std::string& name = entry.symbol->symbol;
    const bool is_new = entry.fix.empty();
    // Sizes of 0 and 1 are often special, and a check at run time serves for them.
    const bool is_narrower =
        now.low > std::max(entry.promised.low, 2.0) || now.high < entry.promised.high;
    if (entry.must_vary && (now.low == now.high || now.high <= 1)) {
      entry.fix = std::to_string(entry.symbol->example.value_or(0).toLong());
      if (is_new)
        object(Reason::FixedDimension, c10::str(entry.where, ": ", name, " == ", entry.fix));
    } else if (entry.must_vary && (!is_new || (by_program && is_narrower))) {
      entry.fix =
          c10::str("Dim('", name, "', min=", static_cast<int64_t>(now.low),
                   now.is_finite() ? c10::str(", max=", static_cast<int64_t>(now.high)) : "", ')');
      if (is_new) object(Reason::NarrowedDimension, entry.fix);
    }
    if (!by_program) entry.promise_only(now);
  }
}

void Dimensions::follow_branch() {
  for (Entry& entry : entries_) {
    const Range now = pool_->simplest(entry.symbol)->range;
    entry.must_vary = entry.must_vary && (!entry.fix.empty() || now.high > std::max(now.low, 1.0));
    entry.promise_only(now);
  }
}

void Dimensions::Entry::promise_only(Range now) {
  promised = {std::max(promised.low, now.low), std::min(promised.high, now.high)};
}

std::string Dimensions::suggested_fixes() const {
  std::string lines;
  for (const Entry& entry : entries_) {
    if (entry.is_named && !entry.fix.empty())
      lines += c10::str("\n  ", entry.symbol->symbol, " = ", entry.fix);
  }
  return lines;
}

std::vector<Program::Dimension> Dimensions::declared() const {
  std::vector<Program::Dimension> dimensions;
  dimensions.reserve(entries_.size());
  for (const Entry& entry : entries_) dimensions.push_back(entry.declared);
  return dimensions;
}

}  // namespace fxx
