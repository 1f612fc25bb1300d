// PyTorch's own indexing looks at sizes before it calls an operator: it leaves out a slice that
// happens to cover everything, and reshapes an assigned value to the sizes that it has now. So
// integers and slices are applied here, and PyTorch gets the rest of the index.
#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "fxx/python/compile/numbers/arithmetic.h"
#include "fxx/python/compile/numbers/boxes.h"
#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/values.h"

namespace fxx::compile {
namespace {

bool is_usual_slice(py::handle part) {
  if (!PySlice_Check(part.ptr())) return false;
  const auto is_bound = [](py::handle bound) { return bound.is_none() || is_int(bound); };
  const auto bounds = bounds_of(part);
  return std::ranges::all_of(bounds, is_bound) &&
         (bounds[2].is_none() || PyLong_AsLongLong(bounds[2].ptr()) > 0);
}

/// How many dimensions a part of an index consumes. Nothing for one that is left to PyTorch whole.
std::optional<int64_t> width_of(RuleContext& context, py::handle part) {
  if (is_int(part) || is_usual_slice(part)) return 1;
  if (part.is_none() || part.ptr() == Py_Ellipsis || PyBool_Check(part.ptr())) return 0;
  if (!is_tensor(part) && !PyList_CheckExact(part.ptr())) return std::nullopt;
  context.access.inspect(part);
  if (!is_tensor(part))
    return std::ranges::all_of(items_of(part), is_int) ? std::optional(1) : std::nullopt;
  const at::Tensor& index = as_tensor(part);
  if (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte) return index.dim();
  return index.dim() > 0 ? std::optional(1) : std::nullopt;
}

/// The part with tracked numbers in the place of the tensors that stand for ints.
py::object with_numbers(RuleContext& context, py::handle part) {
  if (PySlice_Check(part.ptr()) && std::ranges::any_of(bounds_of(part), is_scalar_index)) {
    const auto [start, stop, step] = bounds_of(part);
    return own(PySlice_New(with_numbers(context, start).ptr(), with_numbers(context, stop).ptr(),
                           with_numbers(context, step).ptr()));
  }
  py::object number = is_scalar_index(part) ? read_number(context, part) : py::object();
  return number ? number : borrow(part);
}

/// A part of an index, and the first dimension of the tensor that it applies to.
struct Part {
  py::object object;
  int64_t dim;
};

/// Nothing unless the index is valid and of the usual kinds.
std::optional<std::vector<Part>> parts_of(RuleContext& context, const at::Tensor& tensor,
                                          py::handle index) {
  std::vector<Part> parts;
  int64_t consumed = 0;
  for (py::object& object :
       PyTuple_Check(index.ptr()) ? contents_of(index, Kind::Tuple) : Objects{borrow(index)}) {
    object = with_numbers(context, object);
    const std::optional<int64_t> width = width_of(context, object);
    if (!width) return std::nullopt;
    parts.push_back({std::move(object), std::exchange(consumed, consumed + *width)});
  }
  const auto is_ellipsis = [](const Part& part) { return part.object.ptr() == Py_Ellipsis; };
  if (consumed > tensor.dim() || std::ranges::count_if(parts, is_ellipsis) > 1) return std::nullopt;
  for (Part& later : std::span(std::ranges::find_if(parts, is_ellipsis), parts.end()))
    later.dim += tensor.dim() - consumed;
  const auto is_out_of_range = [&](const Part& part) {
    if (!is_int(part.object)) return false;
    const auto position = part.object.cast<int64_t>();
    return position < -tensor.size(part.dim) || position >= tensor.size(part.dim);
  };
  return std::ranges::none_of(parts, is_out_of_range) ? std::optional(parts) : std::nullopt;
}

struct Narrowed {
  at::Tensor view;
  py::list rest;
  bool adds_dimensions = false;
  bool is_advanced = false;
};

Narrowed narrow(at::Tensor view, const std::vector<Part>& parts, const Boxing& boxing) {
  const auto bound = [&](py::handle number, int64_t otherwise) {
    return number.is_none() ? c10::SymInt(otherwise) : boxing.scalar(number).toSymInt();
  };
  Narrowed narrowed;
  int64_t selected = 0;
  for (const auto& [object, dim] : parts) {
    if (is_int(object)) {
      view = view.select_symint(dim - selected++, bound(object, 0));
    } else if (PySlice_Check(object.ptr())) {
      const auto [start, stop, step] = bounds_of(object);
      if (!start.is_none() || !stop.is_none() || !step.is_none()) {
        view = view.slice_symint(dim - selected, bound(start, 0),
                                 bound(stop, std::numeric_limits<int64_t>::max()), bound(step, 1));
      }
      narrowed.rest.append(py::slice(py::none(), py::none(), py::none()));
    } else {
      narrowed.rest.append(object);
      narrowed.adds_dimensions |= object.is_none();
      narrowed.is_advanced |= !object.is_none() && object.ptr() != Py_Ellipsis;
    }
  }
  narrowed.view = std::move(view);
  return narrowed;
}

py::object get(const Narrowed& narrowed, const at::Tensor& whole) {
  py::object view = to_python(narrowed.view);
  const bool is_done =
      !narrowed.adds_dimensions && !narrowed.is_advanced && !narrowed.view.is_same(whole);
  return is_done ? view : own(PyObject_GetItem(view.ptr(), py::tuple(narrowed.rest).ptr()));
}

/// Assigns through tensors alone, unless the value has more dimensions than they select.
bool put(const Narrowed& narrowed, const at::Tensor& source) {
  c10::List<std::optional<at::Tensor>> indices;
  int64_t kept = narrowed.view.dim();
  int64_t selected = 0;
  for (const py::handle part : narrowed.rest) {
    if (!is_tensor(part) || as_tensor(part).dim() == 0) return false;
    const at::Tensor& index = as_tensor(part);
    const bool is_mask = index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    kept -= is_mask ? index.dim() : 1;
    selected = std::max<int64_t>(selected, is_mask ? 1 : index.dim());
    indices.push_back(index);
  }
  if (source.dim() > kept + selected) return false;
  narrowed.view.index_put_(indices, source);
  return true;
}

void set(RuleContext& context, const Narrowed& narrowed, const at::Tensor& whole,
         py::object value) {
  if (is_tensor(value) && as_tensor(value).dim() > 0) {
    at::Tensor source = as_tensor(value);
    const bool varies = context.recorder.sizing_of(source) == Sizing::Varying;
    if (narrowed.is_advanced) {
      if (put(narrowed, source)) return;
      if (varies && source.size(0) == 1) context.attempt([&] { context.numbers.pin_sizes(value); });
    } else {
      const at::Tensor target = as_tensor(get(narrowed, whole));
      while (source.dim() > target.dim() && source.size(0) == 1) source = source.select(0, 0);
      if (source.dim() < as_tensor(value).dim()) {
        context.attempt([&] {
          for (int64_t d = 0; d < as_tensor(value).dim() - source.dim(); ++d)
            context.numbers.pin(context.numbers.size(value, d));
        });
      }
      if (at::is_expandable_to(source.sizes(), target.sizes())) {
        target.copy_(source);
        return;
      }
    }
  }
  check(PyObject_SetItem(to_python(narrowed.view).ptr(), py::tuple(narrowed.rest).ptr(),
                         value.ptr()));
}

}  // namespace

bool is_scalar_index(py::handle part) {
  if (!is_tensor(part)) return false;
  const at::Tensor& tensor = as_tensor(part);
  return tensor.dim() == 0 && c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) &&
         tensor.scalar_type() != at::kByte;
}

py::object subscript_tensor(RuleContext& context, const Call& call) {
  static const std::array kMethods = {interned("__getitem__"), interned("__setitem__")};
  const py::handle value = call[2];
  if (!is_tensor(call[0]) || context.heap.phase() != Phase::Program ||
      overridden(call[0], kMethods.at(value ? 1 : 0))) {
    return {};
  }
  if (has_torch_function(call.pointers())) return call_override(context, call);
  if (!std::ranges::all_of(call.values, is_unobserved)) return {};
  const at::Tensor& tensor = as_tensor(call[0]);
  std::optional<std::vector<Part>> parts;
  context.attempt([&] {
    context.heap.kind_of(call[0]);
    context.access.require_tensor(call[0]);
    if (value && is_tensor(value)) context.access.require_tensor(value);
    if (!value || is_tensor(value) || is_plain_number(value) || PyBool_Check(value.ptr()))
      parts = parts_of(context, tensor, call[1]);
    if (!parts) context.access.require_tensor(call[0], "this subscript");
  });
  if (!parts || RuleContext::current() == nullptr) return {};

  context.note_progress();
  const Boxing boxing(context);
  const Narrowed narrowed = narrow(tensor, *parts, boxing);
  if (!value) return get(narrowed, tensor);
  try {
    set(context, narrowed, tensor, boxing.box(value));
  } catch (const py::error_already_set&) {
    context.attempt([&] { context.numbers.pin_inputs(); });  // The program may catch it.
    throw;
  }
  return py::none();
}

}  // namespace fxx::compile
