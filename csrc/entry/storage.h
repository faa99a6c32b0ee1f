// FSDP and offloading resize storages under their tensors, and a kernel that read such a tensor would crash.
#pragma once

#include "../binding/tensor.h"

namespace dx {

// What tensors of one shape, layout and dtype need of their storages.
class StorageNeed {
 public:
  // Anything but a strided tensor on the CPU or a GPU needs nothing, since no kernel takes it.
  explicit StorageNeed(py::handle object) {
    if (!PyObject_TypeCheck(object.ptr(), Torch::loaded->tensor_type)) return;
    dlpack::View view;
    if (Torch::loaded->table->view_of(object.ptr(), &view)) {
      PyErr_Clear();
      return;
    }
    item_bytes_ = view.type.bits / 8, span_ = 1;
    for (int dim = 0; dim < view.rank && span_; ++dim) {
      span_ = view.shape[dim] ? span_ + (view.shape[dim] - 1) * view.strides[dim] : 0;
    }
  }

  void check(py::handle tensor) const {
    if (!span_) return;
    const Torch& torch = *Torch::loaded;
    const int64_t needed = (integer(call(torch.storage_offset, tensor)) + span_) * item_bytes_;
    const int64_t held = py::len(call(torch.untyped_storage, tensor));
    if (held < needed) {
      throw std::runtime_error("a tensor needs " + std::to_string(needed) +
                               " bytes, but its storage has been freed or cut to " + std::to_string(held));
    }
  }

 private:
  int64_t span_ = 0, item_bytes_ = 0;  // the span counts elements from the first to the last
};

}  // namespace dx
