#include "fxx/python/compile/numbers/boxes.h"

#include <c10/core/SymNodeImpl.h>

#include <bit>

#include "fxx/python/convert/values.h"
#include "fxx/shape/tensors.h"

namespace fxx::compile {
namespace {

/// Where a schema says `float`, PyTorch asks a box for its value and hands that to the operator. It
/// gets a NaN whose payload names the term, and the recorder exchanges that in turn.
constexpr uint64_t kTicket = 0x7ffd'0000'0000'0000;
thread_local std::vector<Term*> issued;

double ticket_for(Term& term) {
  issued.push_back(&term);
  return std::bit_cast<double>(kTicket + (issued.size() - 1));
}

Term* term_for_ticket(double value) {
  const uint64_t position = std::bit_cast<uint64_t>(value) - kTicket;
  return position < issued.size() ? issued[position] : nullptr;
}

class Box final : public c10::SymNodeImpl {
 public:
  Box(RuleContext& context, Term& term) : context_(context), term_(term) {}

  Term& term() const { return term_; }

  bool is_int() override { return !is_float(); }
  bool is_float() override { return PyFloat_CheckExact(term_.value.ptr()); }
  bool is_bool() override { return false; }
  bool has_hint() override { return true; }
  std::string str() override { return c10::str(c10::IValue(pinned())); }
  int64_t int_() override { return pinned().toLong(); }
  int64_t guard_int(const char* /*file*/, int64_t /*line*/) override { return int_(); }
  double guard_float(const char* /*file*/, int64_t /*line*/) override {
    return is_float() ? ticket_for(term_) : pinned().toDouble();
  }

 private:
  c10::Scalar pinned() {
    const py::gil_scoped_acquire gil;
    context_.attempt_within_call([&] { context_.numbers.pin(term_.value); });
    return to_ivalue(term_.value).toScalar();
  }

  RuleContext& context_;
  Term& term_;
};

Term* term_in(c10::SymNodeImpl* node) {
  return typeid(*node) == typeid(Box) ? &static_cast<Box*>(node)->term() : nullptr;
}

}  // namespace

Boxing::Boxing(RuleContext& context)
    : context_(context), before_(context.recorder.accept_boxes(true)), tickets_(issued.size()) {}

Boxing::~Boxing() {
  context_.recorder.accept_boxes(before_);
  issued.resize(tickets_);
}

c10::Scalar Boxing::scalar(py::handle number) const {
  Term* term = context_.numbers.find(number);
  if (term == nullptr) return to_ivalue(number).toScalar();
  const c10::SymNode node = c10::make_intrusive<Box>(context_, *term);
  return node->is_int() ? c10::Scalar(c10::SymInt(node)) : c10::Scalar(c10::SymFloat(node));
}

py::object Boxing::box(py::handle value) const {
  if (context_.numbers.find(value) != nullptr) return to_python(c10::IValue(scalar(value)));
  if (!context_.numbers.is_in(value)) return borrow(value);
  py::list items;
  for (const py::handle item : items_of(value))
    items.append(context_.numbers.find(item) != nullptr ? box(item) : borrow(item));
  return PyList_Check(value.ptr()) ? py::object(items) : py::tuple(items);
}

Term* term_in_box(const c10::IValue& value) {
  if (value.isDouble()) return term_for_ticket(value.toDouble());
  if (value.isSymInt()) return term_in(value.toSymInt().toSymNodeImplUnowned());
  const bool is_wrapped =
      value.isTensor() && value.toTensor().defined() && is_wrapped_number(value.toTensor());
  if (!is_wrapped && !value.isSymFloat()) return nullptr;
  // Torch wraps the node of a float in one of its own, and notes on a tensor what that stands for.
  const py::gil_scoped_acquire gil;
  const py::handle tensor = is_wrapped ? python_object_of(value.toTensor()) : py::handle();
  if (is_wrapped && !tensor) return nullptr;
  const c10::IValue number =
      to_ivalue(is_wrapped ? py::getattr(tensor, "_wrapped_number", py::none()) : to_python(value));
  if (number.isSymFloat()) return term_in(number.toSymFloat().toSymNodeImplUnowned());
  return number.isSymInt() ? term_in_box(number) : nullptr;
}

}  // namespace fxx::compile
