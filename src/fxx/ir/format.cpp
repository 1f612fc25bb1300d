#include "fxx/ir/format.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "fxx/ir/value.h"

namespace fxx {
namespace {

class FormattedImpl final : public c10::TensorImpl {
 public:
  FormattedImpl(const c10::TensorImpl& model, const Format& format,
                const c10::VariableVersion& version, bool allows_changes)
      : TensorImpl(c10::Storage(model.storage()), model.key_set() - c10::python_ks, model.dtype()),
        format(format) {
    copy_tensor_metadata(&model, this, version, allows_changes);
    set_custom_layout(true);
  }

  using Copy = c10::intrusive_ptr<TensorImpl>;
  Copy shallow_copy_and_detach(const c10::VariableVersion& version, bool allows) const override {
    return c10::make_intrusive<FormattedImpl>(*this, format, version, allows);
  }
  Copy shallow_copy_and_detach(c10::VariableVersion&& version, bool allows) const override {
    return shallow_copy_and_detach(std::as_const(version), allows);
  }

  Format format;

 private:
  c10::Layout layout_custom() const override { return format.layout; }
};

}  // namespace

Format Format::of(const at::TensorBase& tensor) {
  Format format{tensor.layout()};
  if (format.is_strided()) return format;
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (const auto* formatted = dynamic_cast<const FormattedImpl*>(impl)) return formatted->format;
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl))
    format.dense_dims = static_cast<int8_t>(coo->dense_dim());
  if (const auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
    format.dense_dims = static_cast<int8_t>(compressed->dense_dim());
    format.index_dtype = compressed->plain_indices().scalar_type();
    if (format.layout == c10::kSparseBsr || format.layout == c10::kSparseBsc) {
      const auto sizes = compressed->values().sizes().slice(compressed->plain_indices().dim());
      format.block = {static_cast<int32_t>(sizes[0]), static_cast<int32_t>(sizes[1])};
    }
  }
  return format;
}

at::TensorBase in_format(const at::TensorBase& strided, const Format& format) {
  const c10::TensorImpl& model = *strided.unsafeGetTensorImpl();
  return at::detail::make_tensor_base<FormattedImpl>(model, format, model.version_counter(), true);
}

TensorSpec TensorSpec::of_formatted(const at::TensorBase& tensor) {
  const Sizes sizes(tensor.sym_sizes());
  return {sizes,
          Sizes(sizes.size(), 0),
          0,
          tensor.scalar_type(),
          tensor.device(),
          tensor.requires_grad(),
          Format::of(tensor)};
}

}  // namespace fxx
