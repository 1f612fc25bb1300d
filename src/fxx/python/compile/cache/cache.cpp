#include "fxx/python/compile/cache/cache.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "fxx/python/objects/graph_object.h"
#include "fxx/runtime/region_plans.h"

namespace fxx::compile {

py::object graph_object(const Graph& graph) {
  py::object copy = new_graph();
  GraphObject::of(copy).copy_all(graph, nullptr);
  return copy;
}

Site& Cache::site_at(const ResumePoint* place) {
  const size_t id = place != nullptr ? place->id : 0;
  if (id >= sites_.size()) sites_.resize(id + 1);
  return sites_[id];
}

bool Cache::has_room_for(const ResumePoint* place) {
  constexpr size_t kMaxPlaces = 20'000;
  Site& site = site_at(place);
  // After a break it is the program itself that makes new classes, and it would never stop.
  if (site.captures >= capture_limit && place == nullptr)
    site.captures -=
        std::erase_if(site.entries, [](auto& entry) { return entry->guards.is_dead(); });
  return site.captures < capture_limit && (place == nullptr || place->id < kMaxPlaces);
}

void Cache::add(const ResumePoint* start, const std::shared_ptr<CacheEntry>& entry) {
  entry->number = ++entry_count_;
  auto& entries = site_at(start).entries;
  entries.insert(entries.begin(), entry);
}

bool Cache::add(LateBreak late) {
  if (late_break_at(late.place) != nullptr) return false;
  late_offsets_.emplace(late.place->code->code().ptr(), late.place->instruction->offset);
  late_breaks_.push_back(std::move(late));
  return true;
}

const Refusal* Cache::late_break_at(const ResumePoint* place) const {
  const auto found = std::ranges::find(late_breaks_, place, &LateBreak::place);
  return found != late_breaks_.end() ? &found->cause : nullptr;
}

bool Cache::note_eager_run(const std::string& reason) {
  if (std::ranges::count(eager_runs_, reason) > 0) return false;
  eager_runs_.push_back(reason);
  return true;
}

void Cache::note_recapture(std::string guard) {
  if (recaptures_.size() < capture_limit) recaptures_.push_back(std::move(guard));
}

py::tuple Cache::report() const {
  std::vector<std::shared_ptr<const CacheEntry>> entries;
  for (const Site& site : sites_) std::ranges::copy(site.entries, std::back_inserter(entries));
  std::ranges::sort(entries, {}, &CacheEntry::number);
  py::list rows;
  for (const auto& entry : entries) {
    const RegionPlans* plans = entry->executable ? entry->executable->region_plans() : nullptr;
    py::list joint;
    if (plans != nullptr) {
      for (const auto& graph : plans->joint_graphs()) joint.append(graph_object(*graph));
    }
    rows.append(py::make_tuple(entry->graph ? graph_object(*entry->graph) : py::none(),
                               entry->guards.describe_all(), entry->refusal, entry->break_cause,
                               plans != nullptr ? plans->describe() : "", entry->subgraphs, joint));
  }
  py::list breaks;
  for (const LateBreak& late : late_breaks_) breaks.append(late.cause.what());
  return py::make_tuple(rows, eager_runs_, breaks, recaptures_);
}

void Cache::for_each_compiled(const std::function<void(py::handle)>& f) const {
  for (const Site& site : sites_) {
    for (const auto& entry : site.entries) f(entry->compiled);
  }
}

}  // namespace fxx::compile
