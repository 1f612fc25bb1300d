// Guards describe the objects as a segment found them. If another thread changes one during a
// capture, the program's next read would pass for a constant, so that capture is given up.
#include "fxx/python/compile/heap/heap.h"

namespace fxx::compile {

void Heap::note_seen(Outer& outer, py::handle key, py::handle value) const {
  if (!is_shared_) return;
  if (!outer.seen) outer.seen = py::dict();
  outer.seen[key] = value ? value : py::handle(outer.object);  // It stands for a missing one.
}

py::handle Heap::as_last_seen(py::handle object, py::handle key, py::handle value) const {
  Outer* outer = find(object);
  if (outer == nullptr || phase_ != Phase::Program || (outer->writes && outer->writes->parts.all))
    return value;
  const py::handle seen = outer->seen ? PyDict_GetItem(outer->seen.ptr(), key.ptr()) : nullptr;
  if (!seen) {
    // Imports and lazy attributes fill what was missing, out of sight.
    if (value) note_seen(*outer, key, value);
  } else if (!seen.is(value ? value : object) &&
             (numbers_.find(seen) != nullptr || !is_interchangeable(seen, value))) {
    throw Refusal(Reason::Contended, describe_object(object));
  }
  return value;
}

void Heap::require_as_left(const Outer& outer) {
  const std::optional<Objects>& latest = outer.writes->latest;
  if (latest && !std::ranges::equal(pointers_to(*latest),
                                    pointers_to(contents_of(outer.object, outer.kind)))) {
    throw Refusal(Reason::Contended, describe_object(outer.object));
  }
}

void Heap::note_updates() {
  ska::flat_hash_map<Reg, const Outer*> written;
  for_each_written([&](const Outer& outer) { written.emplace(outer.reg, &outer); });
  if (written.empty()) return;
  guards_.find_updates([&](const Command& command) {
    if (command.code == Command::Lookup) return written_in_classes_.contains(command.constant);
    const auto found = written.find(command.a);
    if (found == written.end() || found->second->kind == Kind::Frame) return false;
    const auto is_written = [&outer = *found->second, this](py::handle key) {
      return outer.writes->parts.overlap(key) && !is_tainted(outer.object, key);
    };
    switch (command.code) {
      case Command::Item: return is_written(command.constant);
      case Command::Member: return is_written(py::int_(command.number));
      case Command::ItemAt:
      case Command::Index:
      case Command::Contents:
      case Command::Length:
      case Command::NotEmpty: return is_written({});
      default: return false;
    }
  });
}

}  // namespace fxx::compile
