#include "fxx/python/cpython/assembler.h"

#include <opcode.h>

#include <algorithm>
#include <array>

#include "fxx/python/cpython/python.h"

namespace fxx {
namespace {

/// How many code units of inline cache follow an instruction.
int cache_units(int opcode) {
  static const auto kUnits = [] {
    std::array<int, 256> units{};
    const py::handle table = import_forever("opcode", "_inline_cache_entries");
    const py::handle names = import_forever("opcode", "opname");
    for (size_t i = 0; i < units.size(); ++i) {
      const py::int_ number(i);
      units.at(i) =
          (kSince313 ? table.attr("get")(names[number], 0) : py::object(table[number])).cast<int>();
    }
    return units;
  }();
  return kUnits.at(opcode);
}

/// An entry of the line table for up to eight code units, without columns.
void append_location(std::string& table, int units, int line_step) {
  constexpr int kNoColumns = 13;
  table += static_cast<char>(128 + (kNoColumns * 8) + units - 1);
  int rest = line_step < 0 ? (-line_step * 2) + 1 : line_step * 2;
  for (; rest >= 64; rest /= 64) table += static_cast<char>(64 + (rest % 64));
  table += static_cast<char>(rest);
}

}  // namespace

int Assembler::Pool::add(py::handle item) {
  const auto [entry, is_new] = index.emplace(item.ptr(), static_cast<int>(index.size()));
  if (is_new) items.append(item);
  return entry->second;
}

Assembler::Assembler(Header header)
    : header_(std::move(header)), line_(header_.first_line), last_line_(line_) {
  constants_.add(py::none());  // The first constant is the docstring.
  emit(RESUME, 0, 0);
}

void Assembler::emit(int opcode, int arg, int stack_effect) {
  const size_t start = code_.size();
  for (int scale = 256 * 256 * 256; scale > 1; scale /= 256) {
    if (arg >= scale) code_ += {static_cast<char>(EXTENDED_ARG), static_cast<char>(arg / scale)};
  }
  code_ += {static_cast<char>(opcode), static_cast<char>(arg)};
  code_.append(2 * static_cast<size_t>(cache_units(opcode)), static_cast<char>(CACHE));
  for (auto units = static_cast<int>(code_.size() - start) / 2; units > 0; units -= 8) {
    append_location(lines_, std::min(units, 8), line_ - std::exchange(last_line_, line_));
  }
  depth_ += stack_effect;
  max_depth_ = std::max(max_depth_, depth_);
}

void Assembler::load(int variable) {
#ifdef LOAD_FAST_CHECK
  emit(LOAD_FAST_CHECK, variable, 1);  // The nodes of an edited graph may be out of order.
#else
  emit(LOAD_FAST, variable, 1);
#endif
}

void Assembler::store(int variable) { emit(STORE_FAST, variable, -1); }

void Assembler::load_constant(py::handle value) { emit(LOAD_CONST, constants_.add(value), 1); }

void Assembler::load_global(py::handle name) { emit(LOAD_GLOBAL, names_.add(name) * 2, 1); }

void Assembler::load_attribute(py::handle name) {
  emit(LOAD_ATTR, names_.add(name) * (kSince312 ? 2 : 1), 0);
}

void Assembler::build(Container container, int items) {
  constexpr std::array kOpcodes = {BUILD_LIST, BUILD_TUPLE, BUILD_MAP, BUILD_SLICE};
  emit(kOpcodes.at(static_cast<size_t>(container)),
       container == Container::Dict ? items / 2 : items, 1 - items);
}

void Assembler::begin_call() {
  if (!kSince313) emit(PUSH_NULL, 0, 1);
}

void Assembler::begin_arguments() {
  if (kSince313) emit(PUSH_NULL, 0, 1);
}

void Assembler::end_call(int arguments, const py::tuple& keywords) {
  if (!keywords.empty()) {
#ifdef CALL_KW
    load_constant(keywords);
    return emit(CALL_KW, arguments, -arguments - 2);
#else
    emit(KW_NAMES, constants_.add(keywords), 0);
#endif
  }
#ifdef PRECALL
  emit(PRECALL, arguments, 0);
#endif
  emit(CALL, arguments, -arguments - 1);
}

void Assembler::leave() { emit(RETURN_VALUE, 0, -1); }

py::object Assembler::finish() const {
  const int flags = CO_OPTIMIZED + CO_NEWLOCALS + (header_.has_rest ? CO_VARARGS : 0) +
                    (header_.has_options ? CO_VARKEYWORDS : 0);
  const py::handle code_type(reinterpret_cast<PyObject*>(&PyCode_Type));
  return code_type(header_.positional, 0, header_.keyword_only, header_.variables.size(),
                   max_depth_, flags, py::bytes(code_), py::tuple(constants_.items),
                   py::tuple(names_.items), py::tuple(header_.variables), header_.file,
                   header_.name, header_.name, header_.first_line, py::bytes(lines_), py::bytes());
}

}  // namespace fxx
