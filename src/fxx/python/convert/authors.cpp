#include "fxx/python/convert/authors.h"

#include <algorithm>

#include "fxx/python/convert/hooks.h"

namespace fxx {

Author find_author(py::handle code) {
  const py::object starts_with = code.attr("co_filename").attr("startswith");
  const auto row = std::ranges::find_if(items_of(hooks().AUTHORS), [&](py::handle entry) {
    return starts_with(py::handle(items_of(entry)[0])).cast<bool>();
  });
  return static_cast<Author>(PyLong_AsLong(items_of(*row)[1]));
}

}  // namespace fxx
