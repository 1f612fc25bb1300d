// Any text must give an expression or an `archive::Error`, and an integer must keep its value when
// it is printed and read again.
#include <map>

#include "fxx/archive/expression_text.h"
#include "fxx/archive/package.h"

namespace {

using namespace fxx;

class Symbols final : public archive::Scope {
 public:
  const Expr* symbol(const std::string& name, NumberKind kind) override {
    const Expr*& known = symbols[name];
    return known != nullptr ? known : known = pool.symbol(kind, {.low = 0}, 7);
  }
  const Expr* input(std::span<const Step> /*path*/) override {
    return symbol("s0", NumberKind::Int);
  }

  ExprPool pool;
  std::map<std::string, const Expr*> symbols;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Symbols scope;
  try {
    const Expr* expr =
        parse_expression({reinterpret_cast<const char*>(data), size}, scope.pool, scope);
    archive::ExpressionPrinter printer;
    const std::string& text = printer.print(expr);
    // What is too long, or not finite, is printed as a symbol of its own.
    const bool is_exact = std::ranges::all_of(printer.names(), [](auto& entry) {
      return entry.first->is_symbol() && entry.first->kind == NumberKind::Int;
    });
    const Expr* again = parse_expression(text, scope.pool, scope);
    if (is_exact && expr->kind == NumberKind::Int && expr->example && again->example &&
        again->example->toLong() != expr->example->toLong() &&
        text.find("Float") == std::string::npos) {
      std::abort();
    }
  } catch (const archive::Error&) {
    return 0;
  }
  return 0;
}
