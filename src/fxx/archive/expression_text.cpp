#include "fxx/archive/expression_text.h"

#include <charconv>
#include <cmath>

#include "fxx/archive/json_text.h"
#include "fxx/archive/package.h"

namespace fxx::archive {
namespace {

using enum Builtin;

struct Function {
  std::string_view name;
  Builtin op;
  bool is_reversed = false;
};

/// The first name of each builtin is the one to write.
constexpr auto kFunctions = std::to_array<Function>({
    {"Add", Add},
    {"Mul", Mul},
    {"FloorDiv", FloorDiv},
    {"CleanDiv", FloorDiv},
    {"PythonMod", Mod},
    {"Mod", Mod},
    {"IntTrueDiv", TrueDiv},
    {"FloatTrueDiv", TrueDiv},
    {"Rational", TrueDiv},
    {"PowByNatural", Pow},
    {"FloatPow", Pow},
    {"Pow", Pow},
    {"Min", Min},
    {"min", Min},
    {"torch.sym_min", Min},
    {"Max", Max},
    {"max", Max},
    {"torch.sym_max", Max},
    {"Equality", Eq},
    {"Eq", Eq},
    {"Unequality", Ne},
    {"Ne", Ne},
    {"StrictLessThan", Lt},
    {"LessThan", Le},
    {"StrictGreaterThan", Lt, true},
    {"GreaterThan", Le, true},
    {"And", And},
    {"Or", Or},
    {"BitwiseFn_bitwise_and", And},
    {"BitwiseFn_bitwise_or", Or},
    {"Not", Not},
    {"torch.sym_not", Not},
    {"Abs", Abs},
    {"abs", Abs},
    {"ToFloat", Float},
    {"float", Float},
    {"torch.sym_float", Float},
    {"TruncToInt", Trunc},
    {"math.trunc", Trunc},
    {"int", Trunc},
    {"torch.sym_int", Trunc},
    {"FloorToInt", Floor},
    {"floor", Floor},
    {"math.floor", Floor},
    {"CeilToInt", Ceil},
    {"ceiling", Ceil},
    {"math.ceil", Ceil},
    {"RoundToInt", Round},
    {"round", Round},
    {"sqrt", Sqrt},
    {"OpaqueUnaryFn_sqrt", Sqrt},
    {"math.sqrt", Sqrt},
    {"torch._sym_sqrt", Sqrt},
});

struct Infix {
  std::string_view token;
  int binding;
  Builtin op;
  bool is_reversed = false;
};

constexpr int kComparison = 4;
constexpr int kShift = 7;
constexpr int kSign = 10;
/// A token comes before any that it starts with.
constexpr auto kInfixes = std::to_array<Infix>({
    {"or ", 1, Or},
    {"and ", 2, And},
    {"<<", kShift, Mul},
    {">>", kShift, FloorDiv},
    {"==", kComparison, Eq},
    {"!=", kComparison, Ne},
    {"<=", kComparison, Le},
    {">=", kComparison, Le, true},
    {"<", kComparison, Lt},
    {">", kComparison, Lt, true},
    {"|", 5, Or},
    {"&", 6, And},
    {"+", 8, Add},
    {"-", 8, Sub},
    {"**", 11, Pow},
    {"*", 9, Mul},
    {"//", 9, FloorDiv},
    {"/", 9, TrueDiv},
    {"%", 9, Mod},
});

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

class Parser {
 public:
  Parser(std::string_view text, ExprPool& pool, Scope& scope)
      : whole_(text), rest_(text), pool_(pool), scope_(scope) {}

  const Expr* parse() {
    if (whole_.size() > kMaxExpressionLength) fail();
    const Expr* expr = expression(0);
    if (peek() != 0 || !rest_.empty()) fail();
    return expr;
  }

 private:
  [[noreturn]] void fail() const {
    constexpr size_t kShown = 120;
    throw Error("it has an expression that is not arithmetic on sizes, or is too large: ",
                quote(whole_.substr(0, kShown)));
  }

  char peek() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_.empty() ? '\0' : rest_.front();
  }
  bool take(std::string_view token) {
    if (peek() == 0 || !rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void require(std::string_view token) {
    if (!take(token)) fail();
  }
  template <class Test>
  std::string_view take_while(const Test& test) {
    const std::string_view taken =
        rest_.substr(0, std::ranges::find_if_not(rest_, test) - rest_.begin());
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view word(bool dotted) {
    if (!is_letter(peek())) fail();
    return take_while([&](char c) { return is_letter(c) || is_digit(c) || (dotted && c == '.'); });
  }
  std::string_view string() {
    const char quote = peek();
    if (quote != '\'' && quote != '"') fail();
    rest_.remove_prefix(1);
    const std::string_view contents = take_while([&](char c) { return c != quote && c != '\\'; });
    require({&quote, 1});
    return contents;
  }
  c10::Scalar number(std::string_view& text) const {
    int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(text.begin(), text.end(), whole);
    const auto as_real = std::from_chars(text.begin(), text.end(), real);
    const bool is_whole = as_whole.ptr == as_real.ptr;
    if ((is_whole ? as_whole : as_real).ec != std::errc()) fail();
    text.remove_prefix(as_real.ptr - text.begin());
    return is_whole ? c10::Scalar(whole) : c10::Scalar(real);
  }

  const Expr* apply(Builtin op, bool is_reversed, const Expr* a, const Expr* b) {
    if ((op == And || op == Or) && (a->kind != b->kind || a->kind == NumberKind::Float)) fail();
    return is_reversed ? pool_.apply(op, b, a) : pool_.apply(op, a, b);
  }

  const Expr* expression(int least) {
    if (++depth_ > kMaxExpressionDepth) fail();
    const Expr* left = operand();
    const Expr* compared = nullptr;  // The `b` of `a < b`, for a `< c` that follows.
    while (const Infix* infix = next_infix(least)) {
      const Expr* right = expression(infix->binding + (infix->op == Pow ? 0 : 1));
      if (infix->binding < kComparison && left->kind != NumberKind::Bool) fail();
      if (infix->binding == kShift) right = pool_.apply(Pow, pool_.constant(2), right);
      const bool chains = compared != nullptr && infix->binding == kComparison;
      const Expr* result = apply(infix->op, infix->is_reversed, chains ? compared : left, right);
      left = chains ? pool_.apply(And, left, result) : result;
      compared = infix->binding == kComparison ? right : nullptr;
    }
    if (least == 0 && take("if ")) left = conditional(left);
    --depth_;
    return left;
  }

  /// The rest of `chosen if condition else other`.
  const Expr* conditional(const Expr* chosen) {
    const Expr* condition = expression(1);
    require("else ");
    return choice(condition, chosen, expression(0));
  }

  /// The rest of `Piecewise(ExprCondPair(a, condition), ..., ExprCondPair(z, true))`.
  const Expr* piecewise() {
    if (++depth_ > kMaxExpressionDepth) fail();
    require("ExprCondPair(");
    const Expr* result = expression(0);
    require(",");
    const Expr* condition = enclosed();
    if (take(",")) {
      result = choice(condition, result, piecewise());
    } else if (!take(")") || condition->decide() != true) {
      fail();
    }
    --depth_;
    return result;
  }

  const Expr* choice(const Expr* condition, const Expr* chosen, const Expr* other) {
    if (condition->kind != NumberKind::Bool || chosen->kind != NumberKind::Int ||
        other->kind != NumberKind::Int)
      fail();
    return pool_.apply(Add, other, pool_.apply(Mul, condition, pool_.apply(Sub, chosen, other)));
  }

  const Infix* next_infix(int least) {
    peek();
    const auto* found =
        std::ranges::find_if(kInfixes, [&](auto& i) { return rest_.starts_with(i.token); });
    return found != kInfixes.end() && found->binding >= least && take(found->token) ? found
                                                                                    : nullptr;
  }

  const Expr* operand() {
    if (take("(")) return enclosed();
    if (take("-")) return pool_.apply(Neg, expression(kSign));
    if (is_digit(peek())) return pool_.constant(number(rest_));
    const std::string_view name = word(/*dotted=*/true);
    if (name == "not") return pool_.apply(Not, expression(kComparison - 1));
    if (name == "True" || name == "true") return pool_.constant(true);
    if (name == "False" || name == "false") return pool_.constant(false);
    if (name == "L") return input();
    if (!take("(")) return scope_.symbol(std::string(name), NumberKind::Int);
    if (name == "Piecewise") return piecewise();
    if (name == "Integer" || name == "Identity") return enclosed();
    return name == "Symbol" || name == "Float" ? literal(name == "Symbol") : call(name);
  }

  const Expr* enclosed() {
    const Expr* inner = expression(0);
    require(")");
    return inner;
  }

  /// As in `Symbol('s0', integer=True)` and `Float('0.5', precision=53)`.
  const Expr* literal(bool is_symbol) {
    std::string_view contents = string();
    take_while([](char c) { return c != ')'; });
    require(")");
    if (!is_symbol) return pool_.constant(number(contents).toDouble());
    const bool is_float = contents.starts_with("zf") || contents.starts_with("zuf");
    return scope_.symbol(std::string(contents), is_float ? NumberKind::Float : NumberKind::Int);
  }

  const Expr* call(std::string_view name) {
    const auto* function = std::ranges::find(kFunctions, name, &Function::name);
    if (function == kFunctions.end()) fail();
    if (info(function->op).arity == 1) return pool_.apply(function->op, enclosed());
    const Expr* result = expression(0);
    require(",");
    do {
      result = apply(function->op, function->is_reversed, result, expression(0));
    } while (take(","));
    require(")");
    return result;
  }

  const Expr* input() {
    std::vector<Scope::Step> path;
    while (peek() == '[' || peek() == '.') {
      if (take(".")) {
        const std::string name(word(/*dotted=*/false));
        path.emplace_back(take("()") ? name + "()" : name);
        continue;
      }
      require("[");
      if (is_digit(peek())) {
        const c10::Scalar index = number(rest_);
        if (index.isFloatingPoint()) fail();
        path.emplace_back(index.toLong());
      } else {
        path.emplace_back(std::string(string()));
      }
      require("]");
    }
    const Expr* found = scope_.input(path);
    if (found == nullptr) fail();
    return found;
  }

  std::string_view whole_;
  std::string_view rest_;
  ExprPool& pool_;
  Scope& scope_;
  int depth_ = 0;
};

std::string spell_operation(const Expr* expr, const std::string& a, const std::string& b) {
  if (expr->op == Neg) return join("Mul(Integer(-1), ", a, ")");
  if (expr->op == Sub) return join("Add(", a, ", Mul(Integer(-1), ", b, "))");
  if (expr->op == Sqrt) return join("FloatPow(", a, ", Float('0.5', precision=53))");
  std::string_view name = std::ranges::find(kFunctions, expr->op, &Function::op)->name;
  if (expr->op == Pow && expr->kind == NumberKind::Float) name = "FloatPow";
  if (expr->op == TrueDiv && expr->a->kind == NumberKind::Float) name = "FloatTrueDiv";
  return join(name, "(", a, b.empty() ? "" : ", ", b, ")");
}

}  // namespace

const Expr* parse_expression(std::string_view text, ExprPool& pool, Scope& scope) {
  return Parser(text, pool, scope).parse();
}

void ExpressionPrinter::declare_input(const Expr* symbol) {
  names_.emplace(symbol, c10::str('s', names_.size()));
}

std::string ExpressionPrinter::name_of(const Expr* symbol) {
  const char* prefix = symbol->kind == NumberKind::Float ? "zuf" : "u";
  return names_.emplace(symbol, c10::str(prefix, names_.size())).first->second;
}

bool ExpressionPrinter::has_only_inputs(const Expr* expr) const {
  std::vector<const Expr*> symbols;
  expr->collect_symbols(symbols);
  return std::ranges::all_of(symbols, [&](const Expr* symbol) {
    return names_.count(symbol) > 0 && names_.at(symbol).starts_with('s');
  });
}

const std::string& ExpressionPrinter::print(const Expr* expr) {
  if (const auto known = texts_.find(expr); known != texts_.end()) return known->second;
  return texts_.emplace(expr, spell(expr)).first->second;
}

std::string ExpressionPrinter::spell(const Expr* expr) {
  // The nodes compute a number. Its text only describes it, so a long one can be a symbol.
  constexpr size_t kMaxDepth = 32;
  const bool is_float = expr->kind == NumberKind::Float;
  const auto as_symbol = [&] {
    const std::string name = name_of(expr);
    const std::string symbol =
        join("Symbol('", name, name.starts_with('s') ? "', positive=True" : "'",
             is_float ? ", real=True)" : ", integer=True)");
    return expr->kind == NumberKind::Bool ? join("Equality(", symbol, ", Integer(1))") : symbol;
  };
  if (expr->constant && expr->kind == NumberKind::Bool)
    return expr->constant->toBool() ? "true" : "false";
  if (expr->constant && !is_float) return c10::str("Integer(", expr->constant->toLong(), ')');
  if (expr->constant && expr->range.is_finite())
    return join("Float('", archive::spell(expr->constant->toDouble()), "', precision=53)");
  const auto is_infinite = [](const Expr* e) {
    return e != nullptr && e->constant && !std::isfinite(e->constant->toDouble());
  };
  if (!expr->op || expr->depth > kMaxDepth || is_infinite(expr->a) || is_infinite(expr->b))
    return as_symbol();

  // sympy does no arithmetic on a truth.
  const auto operand = [&](const Expr* e) {
    if (e->kind != NumberKind::Bool || expr->kind == NumberKind::Bool) return print(e);
    return join("Piecewise(ExprCondPair(Integer(1), ", print(e),
                "), ExprCondPair(Integer(0), true))");
  };
  const std::string a = operand(expr->a);
  const std::string b = expr->b != nullptr ? operand(expr->b) : "";
  if (a.size() + b.size() > kMaxExpressionLength / 2) return as_symbol();
  if (expr->kind == NumberKind::Int && (expr->op == And || expr->op == Or)) return as_symbol();
  return spell_operation(expr, a, b);
}

}  // namespace fxx::archive
