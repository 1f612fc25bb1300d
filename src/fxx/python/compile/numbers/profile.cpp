#include "fxx/python/compile/numbers/profile.h"

#include <bit>

#include "fxx/python/convert/values.h"

namespace fxx::compile {
namespace {

constexpr int64_t kMaxRank = std::numeric_limits<Dimensions>::digits - 1;

/// The marks are PyTorch's, so that either library honours those of the other.
Dimensions marked(py::handle tensor, py::handle mark) {
  const py::handle dimensions = own_attribute(tensor, mark);
  if (!dimensions || !PyAnySet_Check(dimensions.ptr())) return 0;
  const int64_t rank = as_tensor(tensor).dim();
  Dimensions found = 0;
  for (int64_t d = 0; d < rank; ++d) {
    if (dimensions.contains(d) || dimensions.contains(d - rank)) found |= Dimensions{1} << d;
  }
  return found;
}

}  // namespace

bool is_plain_number(py::handle object) {
  if (!PyLong_CheckExact(object.ptr())) return PyFloat_CheckExact(object.ptr());
  int overflow = 0;
  // A `SymInt` keeps the most negative values for its pointers.
  return PyLong_AsLongLongAndOverflow(object.ptr(), &overflow) > -(int64_t{1} << 62) &&
         overflow == 0;
}

uint64_t bits_of(py::handle number) {
  return PyFloat_Check(number.ptr()) ? std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(number.ptr()))
                                     : PyLong_AsUnsignedLongLongMask(number.ptr());
}

bool Profile::number_varies(Path path, py::handle number) {
  const bool is_float = PyFloat_CheckExact(number.ptr());
  // A clock or a random number is never the same twice, and a loop counts whatever the caller says.
  if (path.root == Path::Root::Result && is_float) return true;
  if (dynamic_ == false && path.root < Path::Root::Variable) return false;
  if (dynamic_ == true && path.root != Path::Root::State) return true;
  const uint64_t bits = bits_of(number);
  Number& seen = numbers_.emplace(path.hash + (is_float ? 1 : 0), Number{bits}).first->second;
  return seen.varies |= seen.bits != bits;
}

std::optional<Dimensions> Profile::varying_sizes(Path path, py::handle tensor) {
  static const std::array kMarks = {interned("_dynamo_dynamic_indices"),
                                    interned("_dynamo_weak_dynamic_indices"),
                                    interned("_dynamo_static_indices")};
  const at::Tensor& given = as_tensor(tensor);
  if (given.dim() == 0 || given.dim() > kMaxRank) return std::nullopt;
  const auto [entry, is_new] = layouts_.emplace(path.hash + given.dim(), Layout());
  auto& [sizes, strides, varying] = entry->second;
  if (is_new) {
    sizes.append(given.sizes().begin(), given.sizes().end());
    strides.append(given.strides().begin(), given.strides().end());
  }
  Dimensions changed = marked(tensor, kMarks[0]) | marked(tensor, kMarks[1]);
  const bool presumed = dynamic_ == true && path.root != Path::Root::State;
  for (int64_t d = 0; d < given.dim() && dynamic_ != false; ++d) {
    if (presumed || given.size(d) != sizes[d]) changed |= Dimensions{1} << d;
  }
  const bool moved = dynamic_ != false && given.strides() != c10::IntArrayRef(strides);
  if (changed != 0 || moved) varying = varying.value_or(0) | changed;
  return varying ? std::optional(*varying & ~marked(tensor, kMarks[2])) : std::nullopt;
}

}  // namespace fxx::compile
