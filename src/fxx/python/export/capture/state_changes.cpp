#include "fxx/python/export/capture/state_changes.h"

#include "fxx/python/convert/values.h"

namespace fxx {
namespace {

bool is_number(py::handle value) {
  return value && (PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr()));
}

/// The items of containers are changes of their own.
bool is_same_to_a_reader(py::handle a, py::handle b) {
  if (!a || !b || !Py_IS_TYPE(a.ptr(), Py_TYPE(b.ptr()))) return false;
  return is_container(a) || PyWeakref_Check(a.ptr()) || (is_atom(a) && a.equal(b));
}

}  // namespace

StateChanges::StateChanges(Snapshot& snapshot) {
  struct Tally {
    size_t assignment;
    size_t agreeing = 0;
  };
  ska::flat_hash_map<const PyObject*, Tally> tallies;
  for (const auto& [path, before, after, sequence_length] : snapshot.changes()) {
    longest_sequence = std::max(longest_sequence, sequence_length);
    const bool was_tensor = before && is_tensor(before);
    const bool is_tensor_now = after && is_tensor(after);
    if (was_tensor && is_tensor_now) {
      const auto [entry, is_new] = tallies.emplace(before.ptr(), Tally{assignments.size()});
      if (is_new) assignments.push_back({path, before, after});
      auto& [index, agreeing] = entry->second;
      agreeing += assignments[index].after.is(after) ? 1 : 0;
      assignments[index].everywhere = agreeing == snapshot.holders(before);
    } else if (was_tensor || is_tensor_now ||
               (is_number(before) && is_number(after) && !before.equal(after))) {
      dropped.push_back(path);
      noticeable.push_back(path);
    } else if (!is_same_to_a_reader(before, after)) {
      noticeable.push_back(path);
    }
  }
}

}  // namespace fxx
