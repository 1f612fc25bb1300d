#include "fxx/python/export/watch/sizes_as_ints.h"

#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/objects.h"
#include "fxx/python/export/watch/code_facts.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

thread_local SizesAsInts* active_disguise = nullptr;

bool is_disguised() {
  return active_disguise != nullptr && Recorder::listening() != nullptr && is_called_by_user();
}

py::object zero_like(py::handle number) {
  static const py::handle integer = import_forever("torch", "SymInt");
  static const py::handle real = import_forever("torch", "SymFloat");
  if (is_instance(number, integer)) return py::int_(0);
  return is_instance(number, real) ? py::object(py::float_(0.0)) : py::bool_(false);
}

struct ClassAttribute {
  PyTypeObject* type;
  const char* name;
  py::object disguised;
  py::object original;  ///< Null if the class inherits it.
};

const std::vector<ClassAttribute>& disguises() {
  static const auto& all = *[] {
    auto* made = new std::vector<ClassAttribute>;
    for (const char* class_name : {"SymInt", "SymFloat", "SymBool"}) {
      const py::handle type = import_forever("torch", class_name);
      const auto add = [&](const char* name, py::object attribute) {
        made->push_back({as_type(type), name, std::move(attribute),
                         borrow(PyDict_GetItemString(as_type(type)->tp_dict, name))});
      };
      const auto method = [](const py::cpp_function& f) {
        return own(PyInstanceMethod_New(f.ptr()));
      };
      const auto shown = [text = py::object(type.attr("__repr__"))](py::handle self) {
        const py::object example = is_disguised() ? active_disguise->spell(self) : py::object();
        return example ? example : text(self);
      };
      add("__repr__", method([shown](py::handle self) { return py::str(shown(self)); }));
      add("__format__", method([shown](py::handle self, py::handle format) {
            return own(PyObject_Format(shown(self).ptr(), format.ptr()));
          }));
      add("__divmod__", method([](const py::object& self, const py::object& other) {
            return py::make_tuple(own(PyNumber_FloorDivide(self.ptr(), other.ptr())),
                                  own(PyNumber_Remainder(self.ptr(), other.ptr())));
          }));
      add("__class__",
          import_module("builtins").attr("property")(py::cpp_function([](py::handle self) {
            return py::type::of(is_disguised() ? zero_like(self) : borrow(self));
          })));
    }
    return made;
  }();
  return all;
}

/// `setattr` would take `__class__` for the class of the class.
void set_class_attribute(const ClassAttribute& attribute, py::handle value) {
  if (attribute.name != std::string_view("__class__"))
    return check(PyObject_SetAttrString(reinterpret_cast<PyObject*>(attribute.type), attribute.name,
                                        value.ptr()));
  PyObject* const attributes = attribute.type->tp_dict;
  check(value ? PyDict_SetItemString(attributes, attribute.name, value.ptr())
              : PyDict_DelItemString(attributes, attribute.name));
  PyType_Modified(attribute.type);
}

void fix_numbers(const std::vector<py::object>& numbers) {
  for (const py::object& number : numbers) {
    if (const c10::Scalar value = to_ivalue(number).toScalar(); value.isSymbolic())
      Symbolic::of(value).fix();
  }
}

}  // namespace

SizesAsInts::SizesAsInts(Callees& callees) : callees_(callees) {
  for (const ClassAttribute& attribute : disguises())
    set_class_attribute(attribute, attribute.disguised);
  active_disguise = this;
}

// NOLINTNEXTLINE(bugprone-exception-escape): it undoes only what the constructor has done.
SizesAsInts::~SizesAsInts() {
  active_disguise = nullptr;
  for (const ClassAttribute& attribute : disguises())
    set_class_attribute(attribute, attribute.original);
}

py::object SizesAsInts::spell(py::handle number) {
  const c10::Scalar value = to_ivalue(number).toScalar();
  if (!value.isSymbolic()) return to_python(c10::IValue(value));
  spelled_.push_back(borrow(number));
  const std::optional<c10::Scalar>& example = Symbolic::of(value).expr()->example;
  return example ? to_python(c10::IValue(*example)) : py::object();
}

void SizesAsInts::disguise_type(Step& call) {
  if (call.instruction().op == Op::Call && call.instruction().arg == 1 &&
      call.call().function.ptr() == reinterpret_cast<PyObject*>(&PyType_Type) &&
      is_symbolic_number(call.peek()))
    call.put(0, zero_like(call.peek()));
}

void SizesAsInts::collect(py::handle value, Numbers& numbers, int depth) const {
  if (!value) return;
  if (const auto text = texts_.find(value.ptr()); text != texts_.end())
    numbers.insert(numbers.end(), text->second.second.begin(), text->second.second.end());
  if (depth < 2 && (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()))) {
    for (PyObject* item : items_of(value)) collect(item, numbers, depth + 1);
  }
}

SizesAsInts::Numbers SizesAsInts::on_stack(const Step& step, int count) const {
  Numbers numbers;
  for (int depth = 0; depth < count; ++depth) collect(step.peek(depth), numbers);
  return numbers;
}

void SizesAsInts::use(py::handle value) {
  Numbers numbers;
  collect(value, numbers);
  fix_numbers(numbers);
}

void SizesAsInts::use_loose_text() { fix_numbers(std::exchange(spelled_, {})); }

void SizesAsInts::mark_result(Step& next, Numbers numbers) {
  if (!PyUnicode_CheckExact(next.peek().ptr()) || py::len(next.peek()) == 0)
    return fix_numbers(numbers);
  const py::object text = unshared_text(next.peek());
  texts_[text.ptr()] = {text, std::move(numbers)};
  next.put(0, text);
}

void SizesAsInts::follow_text(Step& step, Stepper& stepper) {
  if (!spelled_.empty()) {
    // None comes from a logger, and an exception from whatever has put the number in its message.
    const py::handle result = step.height() > 0 ? step.peek() : py::handle();
    if (!result) use_loose_text();
    if (result && !result.is_none() && !PyExceptionInstance_Check(result.ptr()))
      mark_result(step, std::move(spelled_));
    spelled_.clear();
  }
  if (texts_.empty()) return;
  if (is_call(step)) return follow_call(step, stepper);
  const Instruction& instruction = step.instruction();
  switch (instruction.op == Op::Compare ? Touch::Contains : instruction.touch) {
    case Touch::Format:
    case Touch::Join:
    case Touch::Operands:
    case Touch::InPlace:
      if (Numbers numbers = on_stack(step, instruction.count); !numbers.empty())
        stepper.after(step, [this, numbers](Step& next) { mark_result(next, numbers); });
      return;
    case Touch::Contains:
    case Touch::LoadItem:
    case Touch::DeleteItem: return fix_numbers(on_stack(step, 2));
    case Touch::LoadSlice: return fix_numbers(on_stack(step, 3));
    case Touch::StoreItem:
    case Touch::Length:
    case Touch::Iterate: return fix_numbers(on_stack(step, 1));
    case Touch::Hash: return fix_numbers(on_stack(step, instruction.count));
    case Touch::Keys:
      for (int pair = 0; pair < instruction.count; ++pair) use(step.peek((2 * pair) + 1));
      return;
    default: return;
  }
}

void SizesAsInts::follow_call(Step& step, Stepper& stepper) {
  const Step::CallOperands call = step.call();
  Numbers numbers;
  collect(call.self, numbers);
  for (PyObject* value : call.values) collect(value, numbers);
  if (numbers.empty()) return;
  switch (callees_.role_of(call.function)) {
    case Callees::Role::User:
    case Callees::Role::Output:
    case Callees::Role::Message: return;
    case Callees::Role::Text:
      return stepper.after(step, [this, numbers](Step& next) { mark_result(next, numbers); });
    default: return fix_numbers(numbers);
  }
}

}  // namespace fxx
