// Turns where a call's noise comes from into the key that a kernel takes. docs/stream.md defines how keys are drawn.
#pragma once

#include <vector>

#include "../philox.h"
#include "storage.h"

namespace dx {

class KeySource {
 public:
  // A number that stands for the state that the generator was in before this thread's latest draw.
  static inline thread_local uint64_t last_position;

  // The arguments are the functions of these names in dropout_ext/_core/keys.py.
  static void set_up(py::object new_scratch, py::object draw_on_gpu, py::object tensor_key) {
    self = new KeySource;
    self->new_scratch_ = new_scratch, self->draw_on_gpu_ = draw_on_gpu, self->tensor_key_ = tensor_key;
  }

  // The index of a GPU, or -1 for the CPU.
  static int device_of(py::handle x) { return integer(x.attr("get_device")()); }

  // `source` is a key by value, a checked key tensor, a generator, or None for the default generator of `device`,
  // which is that of `x`. With `keeps`, the key has to outlive the call, after which the caller may overwrite a tensor.
  static py::object ready(py::handle x, int device, py::handle source, bool keeps) {
    if (PyList_CheckExact(source.ptr())) return borrowed(source.ptr());
    if (PyObject_TypeCheck(source.ptr(), Torch::loaded->tensor_type)) {
      const Tensor key(source, "the key");
      if (key.device_type() != dlpack::kCpu || key.rank() != 1 || key.count() != 2) {
        return call(self->tensor_key_, x, source, keeps ? Py_True : Py_False);
      }
      const auto* words = static_cast<const uint64_t*>(key.strided(key, kInt64));
      return as_list({words[0], words[key.stride(0)]});
    }
    if (device != kCpuIndex) return call(self->draw_on_gpu_, py::int_(device), source);
    return drawn(self->draw_on_cpu(source), device);
  }

  // A key from one step of a CUDA generator, with no launch.
  static py::object reserve(py::handle generator, int device) {
    uint64_t seed, offset;
    if (PyObject_HasAttr(generator.ptr(), self->philox_state_.ptr())) {
      // It exists from torch 2.14, and is atomic against PyTorch's own kernels too.
      const py::object state = call_method(generator, self->philox_state_, self->step_);
      PyObject* const* parts = items(state, 3);
      seed = word_in(parts[0]), offset = word_in(parts[1]);
    } else {
      // Setting the generator's own offset would make cuDNN rebuild the dropout state of its RNNs, and wait for the
      // GPU. This twin shares the offset, but not the flag that asks for that. None of these calls releases the GIL.
      const py::object twin = call_method(generator, self->graphsafe_get_state_);
      seed = word(call_method(twin, self->initial_seed_)), offset = word(call_method(twin, self->get_offset_));
      call_method(twin, self->set_offset_, py::int_(offset + kStep));
    }
    return drawn(key_at(seed, offset), device);
  }

  // What `last_position` would be after a draw from the generator, which does not move. The CPU's index is -1.
  static uint64_t next_position(py::handle generator, int device) {
    if (device == kCpuIndex) return position_of(self->draw_on_cpu(call_method(generator, self->clone_state_)), device);
    const uint64_t seed = word(call_method(generator, self->initial_seed_));
    return position_of(key_at(seed, word(call_method(generator, self->get_offset_))), device);
  }

 private:
  static constexpr int kCpuIndex = -1;
  static constexpr uint64_t kStep = 4;  // the least that a CUDA generator moves
  static constexpr uint64_t kWordMask = (uint64_t(1) << 62) - 1;
  static constexpr uint64_t kScrambler = 0xD1B54A32D192ED03;  // any odd number with mixed bits would do

  // Two words, and the bound `random_` of a tensor over them.
  struct Scratch {
    py::object draw;
    const uint64_t* words;
  };

  static uint64_t word(py::handle number) { return PyLong_AsUnsignedLongLongMask(number.ptr()); }

  static uint64_t word_in(py::handle object) {
    const Tensor tensor(object, "the generator's state");
    tensor.require_device(dlpack::kCpu);
    return *static_cast<const uint64_t*>(tensor.contiguous(tensor, kInt64, 1));
  }

  static py::object as_list(Key key) {
    py::list words(2);
    PyList_SET_ITEM(words.ptr(), 0, PyLong_FromLongLong(key.seed));
    PyList_SET_ITEM(words.ptr(), 1, PyLong_FromLongLong(key.offset));
    return words;
  }

  static py::object drawn(Key key, int device) {
    last_position = position_of(key, device);
    return as_list(key);
  }

  // The seed is scrambled to keep clear of `make_key(seed)` and of PyTorch's kernels, which would share its counters.
  // The low half of the key's offset is left for samples to count in.
  static Key key_at(uint64_t seed, uint64_t offset) {
    const uint64_t steps = offset / kStep;
    return {seed ^ kScrambler * ((steps >> 32) + 1), steps << 32};
  }

  // It is small enough for Python to hash quickly.
  static uint64_t position_of(Key key, int device) {
    return (key.seed ^ ((key.offset >> 32 | key.offset << 32) + uint64_t(device) * kScrambler) * kScrambler) >> 4;
  }

  // The numbers of `torch.randint(2**62, (2,))`, without its allocation. Drawing releases the GIL, so each draw takes
  // a scratch of its own.
  Key draw_on_cpu(py::handle generator) {
    if (spare_.empty()) {
      const py::object tensor = call(new_scratch_);
      const Tensor words(tensor, "the scratch");
      Scratch scratch{tensor.attr("random_"), static_cast<const uint64_t*>(words.contiguous(words, kInt64, 2))};
      spare_.push_back(std::move(scratch));
    }
    Scratch scratch = std::move(spare_.back());
    spare_.pop_back();
    PyObject* argument = generator.ptr();
    stolen(PyObject_Vectorcall(scratch.draw.ptr(), &argument, 0, generator.is_none() ? nullptr : keyword_.ptr()));
    const Key key{scratch.words[0] & kWordMask, scratch.words[1] & kWordMask};
    spare_.push_back(std::move(scratch));
    return key;
  }

  static inline KeySource* self;  // never deleted, since it holds Python objects

  py::object new_scratch_, draw_on_gpu_, tensor_key_;
  std::vector<Scratch> spare_;
  const py::object step_ = py::int_(kStep), keyword_ = py::make_tuple(interned("generator"));
  const py::object philox_state_ = interned("philox_state"), graphsafe_get_state_ = interned("graphsafe_get_state"),
                   initial_seed_ = interned("initial_seed"), get_offset_ = interned("get_offset"),
                   set_offset_ = interned("set_offset"), clone_state_ = interned("clone_state");
};

}  // namespace dx
