// Reads and writes what Python's containers hold. The methods of the built-in base are used
// throughout, since a subclass's might refuse or react.
#pragma once

#include <span>
#include <vector>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// The key is null outside a dict.
struct Item {
  py::object key;
  py::object value;

  /// By identity, except for bytes.
  bool operator==(const Item& other) const;
};

/// None, or an exact bool, int, float or string.
bool is_atom(py::handle object);
/// A dict, a list, a tuple, a set or a deque.
bool is_container(py::handle object);

/// Whether it keeps state outside any container: in slots, for each thread, or as a small array.
/// The two functions below take such an object too.
bool has_hidden_items(py::handle object);

/// Adds to `items`.
void read_items(py::handle container, std::vector<Item>& items);
/// Makes a container hold `items` and nothing else. One that does already is not touched.
void write_items(py::handle container, std::span<const Item> items);

}  // namespace fxx
