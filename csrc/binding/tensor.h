// Reads PyTorch's tensors without libtorch, through DLPack's table of C functions, and checks them.
// Every pointer that a kernel gets comes from here. The entry has checked the size of each input's storage.
#pragma once

#include "../noise_call.h"
#include "python.h"

namespace dx {

// The parts of DLPack's binary interface, major version 1, that we use.
namespace dlpack {

constexpr int32_t kCpu = 1, kCuda = 2;

struct Type {
  uint8_t code, bits;
  uint16_t lanes;

  bool operator==(Type other) const { return code == other.code && bits == other.bits && lanes == other.lanes; }
};

struct View {
  char* data;
  int32_t device_type, device_index, rank;
  Type type;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Table {
  uint32_t major, minor;
  const void *older_table, *allocate, *to_managed, *from_managed;
  int (*view_of)(void* tensor, View* view);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

}  // namespace dlpack

constexpr dlpack::Type kInt32 = {0, 32, 1}, kInt64 = {0, 64, 1}, kBool = {6, 8, 1};
// In the order of Dtype.
constexpr dlpack::Type kFloatTypes[] = {{2, 32, 1}, {2, 64, 1}, {2, 16, 1}, {4, 16, 1}};

inline dlpack::Type type_of(Dtype dtype) { return kFloatTypes[int(dtype)]; }
// The type in which kernels add up values of this dtype.
inline dlpack::Type sum_type_of(Dtype dtype) { return type_of(dtype == Dtype::float64 ? dtype : Dtype::float32); }

// What each module looks up in PyTorch once, when it is imported. The references are never released.
struct Torch {
  PyTypeObject *tensor_type, *parameter_type, *dtype_type, *generator_type;
  const dlpack::Table* table;
  PyObject *untyped_storage, *storage_offset, *get_num_threads;

  static inline const Torch* loaded = nullptr;

  static void load() {
    const py::module_ torch = py::module_::import("torch");
    const py::object tensor = torch.attr("Tensor"), capsule = tensor.attr("__dlpack_c_exchange_api__");
    const auto* table = static_cast<const dlpack::Table*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!table) throw py::error_already_set();
    if (table->major != 1 || !table->view_of) throw std::runtime_error("this PyTorch does not offer DLPack 1");
    const auto keep = [](py::object object) { return object.release().ptr(); };
    const auto keep_type = [&](py::object type) { return reinterpret_cast<PyTypeObject*>(keep(type)); };
    loaded = new Torch{keep_type(tensor),
                       keep_type(torch.attr("nn").attr("Parameter")),
                       keep_type(torch.attr("dtype")),
                       keep_type(torch.attr("Generator")),
                       table,
                       keep(tensor.attr("untyped_storage")),
                       keep(tensor.attr("storage_offset")),
                       keep(torch.attr("get_num_threads"))};
  }
};

// A tensor, or None. It borrows its shape and strides from the tensor.
class Tensor {
 public:
  Tensor(py::handle object, const char* name) : name_(name) {
    if (object.is_none()) return;
    const Torch& torch = *Torch::loaded;
    if (!PyObject_TypeCheck(object.ptr(), torch.tensor_type)) throw py::type_error(name + std::string(" is no tensor"));
    if (torch.table->view_of(object.ptr(), &view_)) throw py::error_already_set();
    present_ = true;
    for (int dim = 0; dim < rank(); ++dim) count_ *= size(dim);
  }

  explicit operator bool() const { return present_; }
  int rank() const { return view_.rank; }
  int64_t size(int dim) const { return view_.shape[dim]; }
  int64_t stride(int dim) const { return view_.strides[dim]; }
  int64_t count() const { return count_; }
  int element_size() const { return view_.type.bits / 8; }
  dlpack::Type type() const { return view_.type; }
  bool is(dlpack::Type type) const { return view_.type == type; }
  int32_t device_type() const { return view_.device_type; }
  int32_t device_index() const { return view_.device_index; }

  // PyTorch's current stream on the tensor's GPU.
  void* current_stream() const {
    require_device(dlpack::kCuda);
    void* stream = nullptr;
    if (Torch::loaded->table->current_stream(dlpack::kCuda, device_index(), &stream)) throw py::error_already_set();
    return stream;
  }

  Dtype dtype() const {
    for (int index = 0; index < 4; ++index) {
      if (is(kFloatTypes[index])) return Dtype(index);
    }
    fail("has to be float32, float64, float16 or bfloat16");
  }

  // The first element of a tensor of any strides, which has to have this type and be on the device of `first`.
  void* strided(const Tensor& first, dlpack::Type type) const {
    if (!present_) return nullptr;
    if (!is(type)) fail("does not have the dtype that the kernel needs");
    if (device_type() != first.device_type() || device_index() != first.device_index()) {
      fail(std::string("is not on the device of ") + first.name_);
    }
    return view_.data + view_.byte_offset;
  }

  // The same for a contiguous tensor of `count` elements.
  void* contiguous(const Tensor& first, dlpack::Type type, int64_t count) const {
    if (!present_) return nullptr;
    if (count_ != count) fail("has " + std::to_string(count_) + " elements instead of " + std::to_string(count));
    int64_t step = 1;
    for (int dim = rank() - 1; dim >= 0; step *= size(dim--)) {
      if (size(dim) != 1 && stride(dim) != step) fail("has to be contiguous");
    }
    return strided(first, type);
  }

  const Tensor& required(int wanted_rank = -1) const {
    if (!present_ || !count_) fail("is missing or empty");
    if (wanted_rank >= 0 && rank() != wanted_rank) fail("has to have " + std::to_string(wanted_rank) + " dimensions");
    return *this;
  }

  void require_shape_of(const Tensor& other) const {
    bool same = rank() == other.rank();
    for (int dim = 0; same && dim < rank(); ++dim) same = size(dim) == other.size(dim);
    if (!same) fail(std::string("does not have the shape of ") + other.name_);
  }

  void require_device(int32_t type) const {
    if (device_type() != type) fail("is on a device that this backend does not serve");
  }

  [[noreturn]] __attribute__((cold, noinline)) void fail(const std::string& reason) const {
    throw std::runtime_error(std::string("dropout_ext: ") + name_ + " " + reason);
  }

 private:
  dlpack::View view_{};
  const char* name_;
  int64_t count_ = 1;
  bool present_ = false;
};

// A key is a list of its two words, or a tensor beside `first` with one key or one for each sample.
inline Keys read_keys(py::handle key, const Tensor& first, int64_t samples = 1) {
  if (PyList_Check(key.ptr()) && PyList_GET_SIZE(key.ptr()) == 2) {
    const auto word = [&](int index) { return uint64_t(integer(PyList_GET_ITEM(key.ptr(), index))); };
    return {{word(0), word(1)}, nullptr, false};
  }
  const Tensor words(key, "the key");
  const bool per_sample = words.required().rank() == 2;
  return {{}, static_cast<const uint64_t*>(words.contiguous(first, kInt64, per_sample ? 2 * samples : 2)), per_sample};
}

}  // namespace dx
