// A call's arguments as a row of numbers. A plan serves the calls that have its row and pass its guard.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "../binding/tensor.h"

namespace dx {

constexpr int kMostArguments = 24;

// A list of borrowed objects that needs no allocation.
struct Objects {
  PyObject* at[kMostArguments];
  int count = 0;

  void add(PyObject* const* objects, Py_ssize_t more) {
    if (more < 0 || count + more > kMostArguments) throw py::value_error("the call has too many arguments");
    count = std::copy_n(objects, more, at + count) - at;
  }

  py::object pass_to(py::handle function) const {
    return stolen(PyObject_Vectorcall(function.ptr(), at, count, nullptr));
  }

  int find(PyObject* object) const {
    for (int index = 0; index < count; ++index) {
      if (at[index] == object) return index;
    }
    return -1;
  }
};

class Signature {
 public:
  // Each value starts with one of these, so that no two kinds of value can spell the same row.
  enum Tag : int64_t { kSingleton, kInteger, kFloat, kText, kSequence, kTensor, kSameTensor, kAnyRate, kAnyKey,
                       kAnyGenerator };

  Objects tensors;  // the distinct ones

  // False once a value has come that cannot be written down.
  bool is_complete() const { return size_ <= kMostWords; }
  void give_up() { size_ = kMostWords + 1; }

  void add_word(int64_t word) {
    if (size_ < kMostWords) words_[size_] = word;
    ++size_;
    hash_ = (hash_ ^ word) * 0x9E3779B97F4A7C15 + (hash_ >> 29);
  }

  // Types are compared exactly: True is not 1, and a subclass may behave in any way.
  void add_value(PyObject* value, int depth = 0) {
    if (value == Py_None || PyBool_Check(value) || Py_IS_TYPE(value, Torch::loaded->dtype_type)) {
      add_word(kSingleton), add_word(intptr_t(value));
    } else if (PyFloat_CheckExact(value)) {
      add_word(kFloat), add_word(bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
    } else if (PyLong_CheckExact(value)) {
      int overflow;
      add_word(kInteger), add_word(PyLong_AsLongLongAndOverflow(value, &overflow));
      if (overflow) give_up();
    } else if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      add_text(static_cast<const char*>(PyUnicode_DATA(value)), PyUnicode_GET_LENGTH(value));
    } else if ((PyTuple_CheckExact(value) || PyList_CheckExact(value)) && !depth) {
      const Py_ssize_t count = PySequence_Fast_GET_SIZE(value);
      add_word(kSequence), add_word(intptr_t(Py_TYPE(value))), add_word(count);
      for (Py_ssize_t i = 0; i < count && is_complete(); ++i) add_value(PySequence_Fast_GET_ITEM(value, i), 1);
    } else {
      give_up();
    }
  }

  // All else about the tensor is left to the plan's guard. DLPack would be quicker, but takes a millisecond to refuse
  // a meta or wrapped tensor.
  void add_tensor(PyObject* tensor) {
    if (const int earlier = tensors.find(tensor); earlier >= 0) return add_word(kSameTensor), add_word(earlier);
    static PyObject* const is_nested = interned("is_nested").release().ptr();
    static PyObject* const shape = interned("shape").release().ptr();
    if (stolen(PyObject_GetAttr(tensor, is_nested)).ptr() != Py_False) return give_up();
    tensors.at[tensors.count++] = tensor;
    const py::tuple sizes = stolen(PyObject_GetAttr(tensor, shape));
    add_word(kTensor), add_word(sizes.size());
    for (const py::handle size : sizes) PyLong_CheckExact(size.ptr()) ? add_word(integer(size)) : give_up();
  }

  uint64_t hash() const { return hash_; }
  std::vector<int64_t> words() const { return {words_, words_ + size_}; }

  bool equals(const std::vector<int64_t>& words) const {
    return int(words.size()) == size_ && !std::memcmp(words.data(), words_, size_ * sizeof *words_);
  }

 private:
  static constexpr int kMostWords = 256;

  void add_text(const char* text, Py_ssize_t length) {
    add_word(kText), add_word(length);
    for (Py_ssize_t done = 0; done < length && is_complete(); done += 8) {
      int64_t word = 0;
      for (Py_ssize_t i = done; i < lesser(length, done + 8); ++i) word = word << 8 | text[i];
      add_word(word);
    }
  }

  int64_t words_[kMostWords];
  int size_ = 0;
  uint64_t hash_ = 0;
};

}  // namespace dx
