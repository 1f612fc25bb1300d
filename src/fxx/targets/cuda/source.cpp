#include "fxx/targets/cuda/source.h"

#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>

#include <bit>
#include <map>

namespace fxx::cuda {
namespace {

using kernels::Op;
using Task = kernels::Elementwise;

constexpr std::string_view kPrelude = R"(
#define EACH _Pragma("unroll") for (int k = 0; k < kEach; ++k)
struct Half {
  unsigned short bits;
  Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
struct BFloat16 {
  unsigned short bits;
  BFloat16(float x) {
    const unsigned wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};
// Leaves the quotient in `n`, and gives the remainder.
inline unsigned divide(unsigned& n, unsigned divisor, unsigned factor, unsigned shift) {
  const unsigned whole = n;
  n = (__umulhi(n, factor) + n) >> shift;
  return whole - n * divisor;
}
inline T at_least(T x, T low) { return x != x ? x : fmax(x, low); }
inline T at_most(T x, T high) { return x != x ? x : fmin(x, high); }
inline T relu6(T x) { return at_most(at_least(x, 0), 6); }
inline T maximum(T a, T b) { return b != b ? b : at_least(a, b); }
)";

constexpr std::string_view kReductions = R"(
template <bool kMax>
inline T combine(T a, T b) { return kMax ? maximum(a, b) : a + b; }
template <bool kMax>
inline T reduce(const T (&values)[kEach], const bool (&valid)[kEach], T center = 0, T scale = 1) {
  const T identity = kMax ? -__int_as_float(0x7f800000) : 0;
  T total = identity;
  EACH total = combine<kMax>(total, valid[k] ? (values[k] - center) * scale : identity);
  _Pragma("unroll") for (unsigned step = 16; step > 0; step /= 2) {
    if (step < blockDim.x) total = combine<kMax>(total, __shfl_xor_sync(~0u, total, step));
  }
  if (!kManyWarps) return total;
  __shared__ T totals[32];
  __syncthreads();
  if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = total;
  __syncthreads();
  total = threadIdx.x % 32 < blockDim.x / 32 ? totals[threadIdx.x % 32] : identity;
  _Pragma("unroll") for (unsigned step = 16; step > 0; step /= 2)
    total = combine<kMax>(total, __shfl_xor_sync(~0u, total, step));
  return total;
}
// A second pass gives equal numbers their own value as their mean.
inline T mean(const T (&values)[kEach], const bool (&valid)[kEach], unsigned length) {
  const T rough = reduce<false>(values, valid, 0, 1 / T(length));
  const T rest = reduce<false>(values, valid, rough) / T(length);
  return fabs(rest) <= (sizeof(T) == 4 ? T(0x1p-18) : T(0x1p-47)) * fabs(rough) ? rough + rest : rough;
}
)";

/// In terms of the operands `a`, `b` and `c`. Any other instruction is the function of its name.
const std::map<Op, std::string_view> kFormulas = {
    {Op::Neg, "-a"},
    {Op::Abs, "fabs(a)"},
    {Op::Round, "rint(a)"},
    {Op::Relu, "at_least(a, 0)"},
    {Op::Sigmoid, "1 / (1 + exp(-a))"},
    {Op::Silu, "a / (1 + exp(-a))"},
    {Op::Gelu, "a * T(0.5) * (1 + erf(a * T(0.70710678118654752440)))"},
    {Op::GeluTanh,
     "T(0.5) * a * (1 + tanh(T(0.79788456080286535588) * fma(T(0.044715), a * a * a, a)))"},
    {Op::Hardsigmoid, "relu6(a + 3) * T(1.f / 6)"},
    {Op::Hardswish, "a * relu6(a + 3) * T(1.f / 6)"},
    {Op::ToHalf, "float(Half(a))"},
    {Op::ToBFloat16, "float(BFloat16(a))"},
    {Op::Add, "a + b"},
    {Op::Sub, "a - b"},
    {Op::Mul, "a * b"},
    {Op::Div, "a / b"},
    {Op::Minimum, "b != b ? b : at_most(a, b)"},
    {Op::Eq, "a == b"},
    {Op::Ne, "a != b"},
    {Op::Lt, "a < b"},
    {Op::Le, "a <= b"},
    {Op::MultiplyAdd, "fma(a, b, c)"},
    {Op::Where, "a != 0 ? b : c"},
    {Op::Spread, "a"},
};

const std::map<c10::ScalarType, std::string_view> kTypeNames = {
    {c10::kFloat, "float"},       {c10::kDouble, "double"}, {c10::kHalf, "Half"},
    {c10::kBFloat16, "BFloat16"}, {c10::kBool, "bool"},     {c10::kLong, "long long"},
    {c10::kInt, "int"},           {c10::kShort, "short"},   {c10::kChar, "signed char"},
    {c10::kByte, "unsigned char"}};

uint32_t divide_up(int64_t a, int64_t b) { return static_cast<uint32_t>((a + b - 1) / b); }

class Writer {
 public:
  explicit Writer(const Task& task)
      : task_(task), reduces_(std::ranges::any_of(task.code, [](const auto& instruction) {
          return instruction.op >= Op::RowSum;
        })) {}

  Source write() && {
    if (reduces_) {
      take_rows();
    } else {
      take_elements();
    }
    for (size_t i = 0; i < task_.code.size(); ++i) write_instruction(i);
    source_.text = c10::str(
        "using T = ", task_.is_double ? "double" : "float", ";\nconstexpr int kEach = ", each_,
        ";\nconstexpr bool kManyWarps = ", reduces_ && source_.threads[0] > kWarp, ";", kPrelude,
        reduces_ ? kReductions : "", "struct Parameters { void* p[", task_.accesses.size(),
        "]; unsigned n[", source_.numbers.size(), "]; };\nextern \"C\" __global__ void ",
        "__launch_bounds__(", reduces_ ? kMostThreads : kBlock, ") ", kKernelName,
        "(const Parameters in) {\n", body_, "}\n");
    return std::move(source_);
  }

 private:
  static constexpr uint32_t kWarp = 32;
  static constexpr uint32_t kBlock = 128;
  static constexpr uint32_t kMostThreads = 1024;

  template <class... Parts>
  void line(const Parts&... parts) {
    body_ += c10::str("  ", parts..., '\n');
  }

  std::string parameter(uint64_t value) {
    source_.numbers.push_back(static_cast<uint32_t>(value));
    return c10::str("in.n[", source_.numbers.size() - 1, ']');
  }

  /// Division by an invariant, as a multiplication and a shift.
  std::string remainder_of_index(int64_t size) {
    const auto divisor = static_cast<uint64_t>(size);
    const auto shift = std::bit_width(divisor - 1);
    const uint64_t factor = ((((uint64_t{1} << shift) - divisor) << 32) / divisor) + 1;
    std::string call = "divide(index";
    for (const uint64_t value : {divisor, factor, uint64_t(shift)}) call += ", " + parameter(value);
    return call + ')';
  }

  /// A thread past the end loads the last element again, and neither counts nor stores it.
  void find_positions(const std::string& index_and_column) {
    line("bool valid[kEach];");
    line("unsigned column[kEach], row[", task_.rows.size() + 1, "][kEach];");
    line("EACH {");
    line("  ", index_and_column);
    for (size_t d = task_.rows.size(); d-- > 0;)
      line("  row[", d, "][k] = ", d > 0 ? remainder_of_index(task_.rows[d]) : "index", ';');
    line("}");
  }

  void take_elements() {
    constexpr int64_t kFillsDevice = 1 << 18;
    const int64_t count = c10::multiply_integers(task_.rows) * task_.length;
    each_ = count > kFillsDevice ? 8 : 1;
    source_.threads = {kBlock, 1};
    source_.blocks = divide_up(count, int64_t{kBlock} * each_);
    line("const unsigned count = ", parameter(count), ", length = ", parameter(task_.length), ';');
    find_positions(c10::str("unsigned index = (blockIdx.x * kEach + k) * ", kBlock,
                            " + threadIdx.x; valid[k] = index < count; ",
                            "index = min(index, count - 1); column[k] = ",
                            task_.rows.empty() ? "index" : remainder_of_index(task_.length), ';'));
  }

  void take_rows() {
    const int64_t count = c10::multiply_integers(task_.rows);
    each_ = task_.length > int64_t{4} * kBlock ? 8 : task_.length > int64_t{2} * kWarp ? 4 : 2;
    const uint32_t across = std::bit_ceil(divide_up(task_.length, each_));
    source_.threads = {across, across > kWarp ? 1 : kBlock / across};
    source_.blocks = divide_up(count, source_.threads[1]);
    line("const unsigned count = ", parameter(count), ", length = ", parameter(task_.length), ';');
    find_positions(
        "unsigned index = blockIdx.x * blockDim.y + threadIdx.y; "
        "column[k] = k * blockDim.x + threadIdx.x; valid[k] = index < count && column[k] < length; "
        "index = min(index, count - 1); column[k] = min(column[k], length - 1);");
  }

  std::string element(const Task::Instruction& instruction, std::string_view column) {
    const Task::Access& access = task_.accesses[instruction.access];
    std::string index = "0u";
    const auto add = [&](std::string_view position, int64_t stride) {
      if (stride != 0)
        index += c10::str(" + ", position, stride > 1 ? '*' + parameter(stride) : "");
    };
    for (size_t d = 0; d < task_.rows.size(); ++d)
      add(c10::str("row[", d, "][k]"), access.row_strides[d]);
    if (!instruction.per_row) add(column, access.step);
    return c10::str("((", kTypeNames.at(access.dtype), "*)in.p[", instruction.access, "])[", index,
                    ']');
  }

  std::string value_of(const Task::Instruction& instruction) {
    switch (instruction.op) {
      case Op::Load: return element(instruction, "column[k]");
      case Op::Constant:
        return c10::str("__longlong_as_double(", std::bit_cast<uint64_t>(instruction.constant),
                        "ull)");
      case Op::SwapHalves:  // Its operand is a load.
        return element(task_.code[instruction.operands[0]],
                       "(column[k] + (column[k] < length / 2 ? length / 2 : -(length / 2)))");
      default: break;
    }
    const auto& [name, arity] = info(instruction.op);
    const auto formula = kFormulas.find(instruction.op);
    return formula != kFormulas.end() ? std::string(formula->second)
                                      : c10::str(name, arity == 1 ? "(a)" : "(a, b)");
  }

  void write_instruction(size_t i) {
    const Task::Instruction& instruction = task_.code[i];
    const int first = instruction.operands[0];
    if (instruction.op == Op::Store) {
      return line("EACH if (valid[k]", instruction.per_row ? " && column[k] == 0" : "", ") ",
                  element(instruction, "column[k]"), " = v", first, "[k];");
    }
    line("T v", i, "[kEach];");
    if (instruction.op >= Op::RowSum) {
      const bool is_mean = instruction.op == Op::RowMean;
      return line("{ const T a = ",
                  is_mean ? "mean" : c10::str("reduce<", instruction.op == Op::RowMax, '>'), "(v",
                  first, is_mean ? ", valid, length" : ", valid", "); EACH v", i, "[k] = a; }");
    }
    std::string operands;
    for (size_t n = 0; n < info(instruction.op).arity; ++n)
      operands += c10::str("const T ", "abc"[n], " = v", instruction.operands.at(n), "[k]; ");
    line("EACH { ", operands, 'v', i, "[k] = ", value_of(instruction), "; }");
  }

  const Task& task_;
  const bool reduces_;
  int each_ = 1;
  std::string body_;
  Source source_;
};

}  // namespace

Source write_source(const Task& task) { return Writer(task).write(); }

}  // namespace fxx::cuda
