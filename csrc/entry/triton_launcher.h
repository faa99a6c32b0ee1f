// Starts the kernels that Triton has compiled for NVIDIA's GPUs through the driver, in a tenth of Triton's own time.
#pragma once

#include <dlfcn.h>

#include <map>
#include <memory>

#include "../binding/tensor.h"

namespace dx {

// The parts of the CUDA driver that we use. PyTorch has loaded it.
class Driver {
 public:
  static const Driver& loaded() {
    static const Driver driver;
    return driver;
  }

  void launch(void* function, int device, unsigned blocks, unsigned threads, unsigned shared_bytes, void* stream,
              void** values) const {
    // A function runs in its own device's context. A thread that has not used CUDA yet has none.
    void *previous, *context;
    int current = -1;
    check(get_context_(&previous));
    if (previous) check(get_device_(&current));
    if (current != device) {
      check(retain_primary_context_(&context, device));
      check(set_context_(context));
    }
    const int status = launch_(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, values, nullptr);
    if (current != device && previous) check(set_context_(previous));
    check(status);
  }

 private:
  template <class... Parameters>
  struct Function {
    int (*address)(Parameters...);

    Function(const char* name) {
      void* library = dlopen("libcuda.so.1", RTLD_NOW);
      address = reinterpret_cast<int (*)(Parameters...)>(library ? dlsym(library, name) : nullptr);
      if (!address) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
    }

    int operator()(Parameters... arguments) const { return address(arguments...); }
  };

  void check(int status) const {
    if (!status) return;
    const char* text = nullptr;
    error_string_(status, &text);
    throw std::runtime_error(std::string("CUDA error: ") + (text ? text : "unknown"));
  }

  using Size = unsigned;
  Function<void*, Size, Size, Size, Size, Size, Size, Size, void*, void**, void**> launch_ = "cuLaunchKernel";
  Function<void**> get_context_ = "cuCtxGetCurrent";
  Function<void*> set_context_ = "cuCtxSetCurrent";
  Function<int*> get_device_ = "cuCtxGetDevice";
  Function<void**, int> retain_primary_context_ = "cuDevicePrimaryCtxRetain";
  Function<int, const char**> error_string_ = "cuGetErrorString";
};

// One Triton kernel with fixed constants. dropout_ext/kernels/launcher.py describes the arguments.
class TritonLauncher {
 public:
  static py::object make(py::object through_triton, uint64_t specialised) {
    auto launcher = std::make_shared<TritonLauncher>();
    launcher->through_triton_ = through_triton, launcher->specialised_ = specialised;
    return fast_function([launcher](PyObject* const* arguments, Py_ssize_t count, PyObject*) {
      if (count != 3) throw py::type_error("a launcher takes the number of programs, the tensors and the numbers");
      launcher->launch(arguments[0], borrowed(arguments[1]), borrowed(arguments[2]));
      return py::none();
    });
  }

 private:
  static constexpr size_t kMostValues = 48;
  static constexpr int kScratchPointers = 2;  // Triton adds them to every kernel's parameters

  struct Variant {
    py::object compiled;  // keeps the function loaded
    void* function;
    unsigned threads, shared_bytes;
    std::string types;
  };

  void launch(py::handle programs, const py::tuple& tensors, const py::tuple& numbers) {
    const int64_t blocks = integer(programs);
    if (blocks > INT32_MAX) {
      throw py::value_error("the call needs " + std::to_string(blocks) + " thread blocks; the limit is 2**31 - 1");
    }
    const size_t count = tensors.size() + numbers.size();
    if (count > kMostValues) throw py::value_error("the kernel has too many parameters");
    const Tensor first(tensors[0], "the first tensor");

    // Triton compiles a variant for each dtype and alignment of a tensor, and for some kinds of integer.
    uint64_t values[kMostValues + kScratchPointers] = {};
    std::string name(1, char(first.device_index()));
    size_t index = 0;
    for (const py::handle object : tensors) {
      const Tensor tensor(object, "a tensor");
      values[index] = uintptr_t(tensor.strided(first, tensor.type()));
      name += !tensor ? 0 : char(1 | (values[index] % 16 == 0) << 1 | tensor.type().code << 2);
      name += char(tensor.type().bits);
      ++index;
    }
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (!(specialised_ >> (tensors.size() + i) & 1)) continue;
      const int64_t number = integer(numbers[i]);
      name += char((number == 1) | (number % 16 == 0) << 1 | (number == int32_t(number)) << 2);
    }
    const auto found = variants_.find(name);
    if (found == variants_.end()) return learn(name, call(through_triton_, programs, tensors, numbers));

    // The driver reads as many bytes as each parameter has, and the low ones come first.
    const Variant& variant = found->second;
    void* pointers[kMostValues + kScratchPointers];
    size_t passed = 0;
    for (index = 0; index < count + kScratchPointers; ++index) {
      const char type = index < count ? variant.types[index] : 'p';
      if (type == '-') continue;
      pointers[passed++] = values + index;
      if (type == 'p') continue;
      const py::handle number = PyTuple_GET_ITEM(numbers.ptr(), index - tensors.size());
      if (type == 'i') values[index] = integer(number);
      else values[index] = type == 'd' ? bit_cast<uint64_t>(real(number)) : bit_cast<uint32_t>(float(real(number)));
    }
    Driver::loaded().launch(variant.function, first.device_index(), blocks, variant.threads, variant.shared_bytes,
                            first.current_stream(), pointers);
  }

  // `facts` is None if Triton has to make every launch itself.
  void learn(const std::string& name, py::handle facts) {
    if (facts.is_none()) return;
    PyObject* const* fact = items(facts, 5);
    variants_.emplace(name, Variant{borrowed(fact[0]), PyLong_AsVoidPtr(fact[1]), unsigned(integer(fact[2])),
                                    unsigned(integer(fact[3])), py::cast<std::string>(fact[4])});
  }

  py::object through_triton_;
  uint64_t specialised_;  // a bit for each parameter whose value can make Triton compile another variant
  std::map<std::string, Variant> variants_;
};

}  // namespace dx
