#include "fxx/ir/argument.h"

#include <algorithm>
#include <bit>

namespace fxx {
namespace {

bool same_bits(double a, double b) {
  return std::bit_cast<int64_t>(a) == std::bit_cast<int64_t>(b);
}

}  // namespace

const Argument* find_keyword(const Keywords& keywords, std::string_view name) {
  const auto found = std::ranges::find(keywords, name, &Keyword::name);
  return found != keywords.end() ? &found->value : nullptr;
}

bool same_constant(const c10::IValue& a, const c10::IValue& b) {
  if (a.isInt() && b.isInt()) return a.toInt() == b.toInt();
  if (a.isDouble() && b.isDouble()) return same_bits(a.toDouble(), b.toDouble());
  if (a.isString() && b.isString()) return a.toStringView() == b.toStringView();
  if (a.isDevice() && b.isDevice()) return a.toDevice() == b.toDevice();
  if (a.isList() && b.isList())
    return std::ranges::equal(a.toListRef(), b.toListRef(), same_constant);
  if (a.isPyObject() && b.isPyObject()) {
    const auto* x = dynamic_cast<const HostObject*>(a.toPyObjectHolder().get());
    const auto* y = dynamic_cast<const HostObject*>(b.toPyObjectHolder().get());
    return x != nullptr && y != nullptr && x->equals(*y);
  }
  return a.isSameIdentity(b);  // This also finds an undefined tensor equal to None.
}

bool same_argument(const Argument& a, const Argument& b) {
  return a.index() == b.index() && a.visit([&]<class T>(const T& x) {
    const T& y = std::get<T>(b);
    if constexpr (std::is_same_v<T, c10::IValue>) {
      return same_constant(x, y);
    } else if constexpr (std::is_same_v<T, Sequence>) {
      return x.kind == y.kind && std::ranges::equal(x.items, y.items, same_argument);
    } else {
      return x == y;
    }
  });
}

}  // namespace fxx
