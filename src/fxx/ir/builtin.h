// The Python functions that graphs call and the runtime implements itself: indexing into an
// operator's results, arithmetic on sizes and on numbers read from tensors, and control flow.
//
//   cond(predicate, then, otherwise, operands)
//   while_loop(condition, body, carried, operands)
//   map_impl(body, mapped, operands)
//
// Their functions are `get_attr` nodes whose value is a graph, and each gives a tuple.
#pragma once

#include <c10/core/Scalar.h>

#include <cstdint>
#include <string_view>

namespace fxx {

// X(enumerator, Python module, function, number of operands)
#define FXX_BUILTINS(X)                                   \
  X(GetItem, "operator", "getitem", 2)                    \
  X(Add, "operator", "add", 2)                            \
  X(Sub, "operator", "sub", 2)                            \
  X(Mul, "operator", "mul", 2)                            \
  X(TrueDiv, "operator", "truediv", 2)                    \
  X(FloorDiv, "operator", "floordiv", 2)                  \
  X(Mod, "operator", "mod", 2)                            \
  X(Pow, "operator", "pow", 2)                            \
  X(Min, "torch", "sym_min", 2)                           \
  X(Max, "torch", "sym_max", 2)                           \
  X(Eq, "operator", "eq", 2)                              \
  X(Ne, "operator", "ne", 2)                              \
  X(Lt, "operator", "lt", 2)                              \
  X(Le, "operator", "le", 2)                              \
  X(And, "operator", "and_", 2)                           \
  X(Or, "operator", "or_", 2)                             \
  X(Not, "torch", "sym_not", 1)                           \
  X(Neg, "operator", "neg", 1)                            \
  X(Abs, "operator", "abs", 1)                            \
  X(Float, "torch", "sym_float", 1)                       \
  X(Trunc, "math", "trunc", 1)                            \
  X(Floor, "math", "floor", 1)                            \
  X(Ceil, "math", "ceil", 1)                              \
  X(Round, "builtins", "round", 1)                        \
  X(Sqrt, "math", "sqrt", 1)                              \
  X(Cond, "torch.ops.higher_order", "cond", 4)            \
  X(WhileLoop, "torch.ops.higher_order", "while_loop", 4) \
  X(Map, "torch.ops.higher_order", "map_impl", 3)

enum class Builtin : uint8_t {
#define FXX_ENUMERATOR(name, ...) name,
  FXX_BUILTINS(FXX_ENUMERATOR)
#undef FXX_ENUMERATOR
};

#define FXX_ONE(...) +1  // NOLINT(bugprone-macro-parentheses)
constexpr size_t kBuiltinCount = FXX_BUILTINS(FXX_ONE);
#undef FXX_ONE

struct BuiltinInfo {
  std::string_view module;
  std::string_view function;
  size_t arity;
};

const BuiltinInfo& info(Builtin builtin);
inline bool is_control_flow(Builtin builtin) { return builtin >= Builtin::Cond; }
inline bool is_arithmetic(Builtin builtin) {
  return builtin != Builtin::GetItem && !is_control_flow(builtin);
}

/// Applies an arithmetic builtin to concrete numbers by Python's rules. Integers that outgrow
/// 64 bits and division by zero throw. A unary builtin ignores `b`.
c10::Scalar evaluate(Builtin builtin, const c10::Scalar& a, const c10::Scalar& b = 0);

}  // namespace fxx
