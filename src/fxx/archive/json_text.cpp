#include "fxx/archive/json_text.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

namespace fxx::archive {

using Json = nlohmann::json;

std::string quote(std::string_view text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, is_plain)) return join("\"", text, "\"");
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

std::string spell(double number) {
  if (std::isfinite(number)) return Json(number).dump();
  return quote(std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
}

std::string spell(c10::Device device) {
  return join(R"({"type":")",
              device.is_cpu() ? "cpu" : c10::DeviceTypeName(device.type(), /*lower_case=*/true),
              R"(","index":)", device.has_index() ? std::to_string(device.index()) : "null", "}");
}

std::string spell(const TensorSpec& spec,
                  c10::function_ref<std::string(const c10::SymInt&)> number) {
  return join(R"({"dtype":)", encode(spec.dtype), R"(,"sizes":)", list_of(spec.sizes, number),
              R"(,"requires_grad":)", spell(spec.requires_grad), R"(,"device":)",
              spell(spec.device), R"(,"strides":)", list_of(spec.strides, number),
              R"(,"storage_offset":)", number(spec.storage_offset), R"(,"layout":)",
              encode(spec.format.layout), "}");
}

}  // namespace fxx::archive
