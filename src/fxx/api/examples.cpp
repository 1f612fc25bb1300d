#include "fxx/api/examples.h"

#include <algorithm>
#include <set>

#include "fxx/ir/name.h"
#include "fxx/record/program.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

bool is_identifier(std::string_view name) { return is_python_name(name) && name != "self"; }

const Expr& symbol_of(const Program::Dimension& dimension) {
  return *original_expr_of(dimension.symbol);
}

}  // namespace

void complete(std::vector<Example>& examples) {
  std::set<std::string> taken;
  for (Example& example : examples) {
    std::string& name = example.name;
    if (name.empty()) name = examples.size() == 1 ? "x" : c10::str('x', taken.size());
    if (!is_identifier(name) || !taken.insert(name).second)
      throw Error(Error::Kind::Input, "an input cannot be named '", name,
                  "'. Give each its own identifier, which Python does not reserve");
    if (!example.tensor.defined())
      throw Error(Error::Kind::Input, "the example '", name, "' is an undefined tensor");
  }
}

Sizes declare_sizes(const Example& example, const std::shared_ptr<ExprPool>& pool,
                    std::vector<Program::Dimension>& dimensions) {
  if (example.dims.empty()) return {};
  const int64_t rank = example.tensor.dim();
  Sizes sizes(example.tensor.sym_sizes());
  for (const auto& entry : example.dims) {
    const int64_t index = entry.first;
    const Dim& dim = entry.second;
    const auto misfit = [&](const auto&... why) {
      return Error(Error::Kind::Input, "the Dim '", dim.name, "' does not fit dimension ", index,
                   " of '", example.name, "': ", why...);
    };
    if (index < -rank || index >= rank) throw misfit("the example has ", rank, " dimensions");
    if (!is_identifier(dim.name)) throw misfit("its name must be an identifier");
    if (dim.min < 0 || dim.min >= dim.max) throw misfit("it needs 0 <= min < max");
    const int64_t size = example.tensor.size(index);
    if (size < dim.min || size > dim.max) throw misfit("the size ", size, " is out of its range");

    auto known = std::ranges::find(dimensions, dim.name,
                                   [](const auto& other) { return symbol_of(other).symbol; });
    if (known == dimensions.end()) {
      known = dimensions.insert(known, {0, dim.min, dim.max});
      const Expr* symbol = pool->symbol(NumberKind::Int, range_of(*known), size, dim.name);
      known->symbol = Symbolic::scalar(pool, symbol).toSymInt();
    }
    if (known->min != dim.min || known->max != dim.max) throw misfit("another Dim has its name");
    if (const int64_t earlier = symbol_of(*known).example.value_or(0).toLong(); earlier != size)
      throw misfit("it is ", size, " here, and ", earlier, " elsewhere");
    sizes[index < 0 ? index + rank : index] = known->symbol;
  }
  return sizes;
}

void require_varying(std::span<const Program::Dimension> dimensions) {
  for (const Program::Dimension& dimension : dimensions) {
    if (const std::optional<int64_t> size = dimension.symbol.maybe_as_int())
      throw Error(Error::Kind::Capture, "the program works only if the Dim '",
                  symbol_of(dimension).symbol, "' is ", *size,
                  "\nUse sym_size() and the operators that end in _symint, or leave that Dim out.");
  }
}

}  // namespace fxx
