#include "fxx/python/compile/effects/iterators.h"

#include "fxx/ir/words.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"

namespace fxx::compile {
namespace {

/// `__reduce__` tells all about these.
constexpr Words kReducible(
    "list_iterator list_reverseiterator tuple_iterator range_iterator longrange_iterator "
    "str_iterator str_ascii_iterator bytes_iterator set_iterator iterator callable_iterator "
    "reversed enumerate zip map filter");

/// For these it gives a list of what is left, which would miss later changes of the values.
bool iterates_over_dict(std::string_view name) {
  return name == "odict_iterator" || (name.starts_with("dict_") && name.ends_with("iterator"));
}

/// Since Python 3.14, none is.
bool is_reducible_itertool(PyTypeObject* type) {
  static const py::handle reduce = interned("__reduce__");
  const std::string_view name = type->tp_name;
  return name.starts_with("itertools.") && !name.starts_with("itertools._") &&
         _PyType_Lookup(type, reduce.ptr()) != _PyType_Lookup(&PyBaseObject_Type, reduce.ptr());
}

struct DictIteration {
  py::handle dict;  ///< Null once it has ended.
  const char* view;
  bool backwards;
};

DictIteration iteration_of(py::handle iterator, std::string_view name) {
  if (name != "odict_iterator") {
    const auto has = [&](std::string_view part) {
      return name.find(part) != std::string_view::npos;
    };
    const char* view = has("key") ? "keys" : has("value") ? "values" : "items";
    return {member_at(iterator, sizeof(PyObject)), view, has("reverse")};
  }
  // Its first field has a bit each for going backwards, for keys and for values.
  constexpr std::array kViews = {"keys", "keys", "values", "items"};
  const int kind = *reinterpret_cast<const int*>(iterator.ptr() + 1);
  return {member_at(iterator, sizeof(PyObject) + sizeof(void*)), kViews.at(kind / 2),
          kind % 2 == 1};
}

}  // namespace

bool is_known_iterator(py::handle object) {
  const std::string_view name = Py_TYPE(object.ptr())->tp_name;
  return PyGen_CheckExact(object.ptr()) || kReducible.contains(name) || iterates_over_dict(name) ||
         is_reducible_itertool(Py_TYPE(object.ptr()));
}

std::pair<py::object, py::tuple> recipe_of_iterator(py::handle iterator) {
  const py::tuple parts = hooks().reduce_iterator(iterator);
  const std::string_view name = Py_TYPE(iterator.ptr())->tp_name;
  if (iterates_over_dict(name)) {
    if (const auto [dict, view, backwards] = iteration_of(iterator, name); dict) {
      const size_t left = py::len(parts[1][py::int_(0)]);
      return {borrow(hooks().iterate_over_dict), py::make_tuple(dict, view, backwards, left)};
    }
  }
  return {borrow(hooks().restore_iterator), parts};
}

}  // namespace fxx::compile
