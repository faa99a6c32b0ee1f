// An entry stands for a Python function that plans calls, and runs it only for a call that it has no plan for.
#pragma once

#include <memory>
#include <numeric>
#include <unordered_map>

#include "key_source.h"
#include "signature.h"
#include "storage.h"

namespace dx {

class Entry {
 public:
  // The arguments are the values of these names in dropout_ext/_core/entry.py.
  static void set_up(py::object plan_type, py::object deferred_type, py::object tensor_guard, py::tuple state) {
    shared = new Shared{plan_type, deferred_type, tensor_guard, state};
  }

  // `defaults` has a value for some of the `names`, of which the first `positional` may be given by position. `rate`
  // is the position of the drop probability or -1, and `sources` are those of a key or a generator.
  static py::object make(py::object function, py::tuple names, int positional, py::dict defaults, int rate,
                         py::tuple sources) {
    if (names.size() > kMostArguments) throw py::value_error("the function has too many parameters");
    auto entry = std::make_shared<Entry>();
    entry->function_ = function, entry->positional_ = positional, entry->rate_ = rate;
    for (const py::handle name : names) {
      entry->names_.push_back(interned(name.cast<std::string>().c_str()));
      entry->defaults_.push_back(defaults.contains(name) ? py::object(defaults[name]) : py::object());
    }
    for (const py::handle position : sources) entry->sources_ |= 1 << integer(position);
    return fast_function([entry](PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
      return (*entry)(given, count, keywords);
    });
  }

  static void forget_plans() {
    ++shared->epoch;
    shared->count = 0;
    std::exchange(shared->plans, {});  // their closures are released once the table is whole again
  }

 private:
  // The Python `Plan`, with where its arguments come from.
  struct Plan {
    py::object run, record;
    int tensors, device = 0;
    bool takes_key;
    std::vector<StorageNeed> needs;  // of the first operands
    int output = -1;                 // which of several results to return
    std::vector<int> positions;      // of each operand among the entry's arguments, or -1 for a constant
    std::vector<py::object> constants;
    std::vector<int64_t> signature;
    py::object guard;

    Plan(py::handle fields, PyObject* const* operands, std::vector<int> where) : positions(std::move(where)) {
      PyObject* const* field = items(fields, 5);
      run = borrowed(field[0]), record = borrowed(field[1]);
      tensors = integer(field[2]), takes_key = field[4] == Py_True;
      for (int i = 0; i < integer(field[3]); ++i) needs.emplace_back(operands[i]);
      if (takes_key) device = KeySource::device_of(operands[0]);
      for (size_t i = 0; i < positions.size(); ++i) {
        constants.push_back(positions[i] < 0 ? borrowed(operands[i]) : py::object());
      }
    }
  };

  struct Shared {
    py::object plan_type, deferred_type, tensor_guard;
    py::tuple state;
    std::unordered_map<uint64_t, std::vector<std::shared_ptr<const Plan>>> plans{};
    uint64_t epoch = 0, count = 0, entries = 0;
  };

  static constexpr size_t kMostPlans = 4096;
  static constexpr size_t kMostVariants = 16;  // of dtype, strides and so on, for one row of numbers
  static inline Shared* shared;  // never deleted, since it holds Python objects

  static bool is(py::handle object, py::handle type) { return py::type::handle_of(object).is(type); }

  static bool is_ordinary_tensor(PyObject* object) {
    return Py_IS_TYPE(object, Torch::loaded->tensor_type) || Py_IS_TYPE(object, Torch::loaded->parameter_type);
  }

  py::object operator()(PyObject* const* given, Py_ssize_t count, PyObject* keywords) const {
    Objects arguments;
    Signature signature;
    if (bind(given, count, keywords, arguments)) describe(arguments, signature);
    else signature.give_up();
    if (const std::shared_ptr<const Plan> plan = find(signature)) return execute(*plan, arguments);

    const uint64_t epoch = shared->epoch;
    const py::object outcome = stolen(PyObject_Vectorcall(function_.ptr(), given, count, keywords));
    if (is(outcome, shared->deferred_type)) return run_deferred(outcome, arguments, signature, epoch);
    if (!is(outcome, shared->plan_type)) return outcome;
    if (arguments.count != int(names_.size())) throw py::type_error("a planned call has to match the parameters");
    std::vector<int> positions(arguments.count);
    std::iota(positions.begin(), positions.end(), 0);
    return execute(*kept(std::make_shared<Plan>(outcome, arguments.at, positions), signature, epoch), arguments);
  }

  // False for a call that does not match the parameters, which is left for Python to refuse.
  bool bind(PyObject* const* given, Py_ssize_t count, PyObject* keywords, Objects& arguments) const {
    const int total = names_.size();
    if (count > positional_) return false;
    for (int i = 0; i < total; ++i) arguments.at[i] = i < count ? given[i] : defaults_[i].ptr();
    for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
      int i = count;
      while (i < total && names_[i].ptr() != PyTuple_GET_ITEM(keywords, k)) ++i;
      if (i == total) return false;
      arguments.at[i] = given[count + k];
    }
    if (std::find(arguments.at, arguments.at + total, nullptr) != arguments.at + total) return false;
    arguments.count = total;
    return true;
  }

  void describe(const Objects& arguments, Signature& signature) const {
    PyTypeObject* generator_type = Torch::loaded->generator_type;
    signature.add_word(number_);
    for (const py::handle read : shared->state) signature.add_value(call(read).ptr());
    for (int i = 0; i < arguments.count && signature.is_complete(); ++i) {
      PyObject* value = arguments.at[i];
      const bool is_source = sources_ >> i & 1;
      if (is_ordinary_tensor(value)) signature.add_tensor(value);
      else if (i == rate_ && is_any_rate(value)) signature.add_word(Signature::kAnyRate);
      else if (is_source && PyList_CheckExact(value)) signature.add_word(Signature::kAnyKey);
      else if (is_source && Py_IS_TYPE(value, generator_type)) signature.add_word(Signature::kAnyGenerator);
      else signature.add_value(value);
    }
  }

  // One plan serves all rates strictly between 0 and 1.
  static bool is_any_rate(PyObject* value) {
    return PyFloat_CheckExact(value) && 0 < PyFloat_AS_DOUBLE(value) && PyFloat_AS_DOUBLE(value) < 1;
  }

  static std::shared_ptr<const Plan> find(const Signature& signature) {
    if (!signature.is_complete()) return nullptr;
    const auto found = shared->plans.find(signature.hash());
    if (found == shared->plans.end()) return nullptr;
    for (const auto& plan : found->second) {  // a guard is C++ that keeps the GIL, so the table cannot change
      if (signature.equals(plan->signature) && signature.tensors.pass_to(plan->guard).ptr() == Py_True) return plan;
    }
    return nullptr;
  }

  // Keeps the plan, unless plans have been forgotten since its planning began.
  static std::shared_ptr<const Plan> kept(std::shared_ptr<Plan> plan, const Signature& signature, uint64_t epoch) {
    if (!signature.is_complete()) return plan;
    plan->guard = signature.tensors.pass_to(shared->tensor_guard);
    if (epoch != shared->epoch) return plan;
    if (shared->count >= kMostPlans) forget_plans();
    plan->signature = signature.words();
    auto& variants = shared->plans[signature.hash()];
    if (variants.size() == kMostVariants) variants.pop_back();
    else ++shared->count;
    variants.insert(variants.begin(), plan);
    return plan;
  }

  // Makes the call that the function has handed back. Its plan is kept under this entry's signature if the next such
  // call can go straight to it.
  py::object run_deferred(py::handle deferred, const Objects& arguments, const Signature& signature,
                          uint64_t epoch) const {
    PyObject* const* field = items(deferred, 3);
    const py::handle entry = field[0];
    const py::tuple operands = borrowed(field[1]);
    const int output = field[2] == Py_None ? -1 : integer(field[2]);
    const auto call_with_operands = [&](const char* name) {
      return stolen(PyObject_Call(entry.attr(name).ptr(), operands.ptr(), nullptr));
    };
    std::vector<int> positions;
    if (!signature.is_complete() || !match(entry, operands, arguments, signature, positions)) {
      return picked(call_with_operands("enter"), output);
    }
    const py::object outcome = call_with_operands("planner");
    if (!is(outcome, shared->plan_type)) return picked(outcome, output);
    const auto plan = std::make_shared<Plan>(outcome, &PyTuple_GET_ITEM(operands.ptr(), 0), positions);
    plan->output = output;
    return execute(*kept(plan, signature, epoch), arguments);
  }

  // Finds each operand that may differ between calls with one signature among the entry's arguments. It fails if one
  // was computed from them, or if a tensor went unused, since Python may have read that tensor's value.
  bool match(py::handle entry, const py::tuple& operands, const Objects& arguments, const Signature& signature,
             std::vector<int>& positions) const {
    const int rate = integer(entry.attr("rate")), source = integer(entry.attr("source"));
    const bool drops_nothing = rate >= 0 && py::float_(0.0).equal(py::object(operands[rate]));
    uint32_t used = 0;
    for (int i = 0; i < int(operands.size()); ++i) {
      PyObject* operand = PyTuple_GET_ITEM(operands.ptr(), i);
      const bool is_tensor = PyObject_TypeCheck(operand, Torch::loaded->tensor_type);
      int position = -1;
      if (is_tensor || (!drops_nothing && (i == rate || (i == source && operand != Py_None)))) {
        position = i != rate ? arguments.find(operand) : rate_ >= 0 && operand == arguments.at[rate_] ? rate_ : -1;
        if (position < 0) return false;
      }
      if (is_tensor) used |= 1 << signature.tensors.find(operand);
      positions.push_back(position);
    }
    return used == (uint32_t(1) << signature.tensors.count) - 1;
  }

  static py::object picked(py::object results, int output) { return output < 0 ? results : results[py::int_(output)]; }

  static py::object execute(const Plan& plan, const Objects& arguments) {
    PyObject* places[1 + kMostArguments];  // the first is for `record`
    PyObject** operands = places + 1;
    const int count = plan.positions.size();
    for (int i = 0; i < count; ++i) {
      operands[i] = plan.positions[i] < 0 ? plan.constants[i].ptr() : arguments.at[plan.positions[i]];
    }
    for (size_t i = 0; i < plan.needs.size(); ++i) plan.needs[i].check(operands[i]);
    py::object key;
    if (plan.takes_key) {
      key = KeySource::ready(operands[0], plan.device, operands[plan.tensors], !plan.record.is_none());
      operands[plan.tensors] = key.ptr();
    }
    if (plan.record.is_none()) {
      return picked(stolen(PyObject_Vectorcall(plan.run.ptr(), operands, count, nullptr)), plan.output);
    }
    const py::tuple call(1 + count - plan.tensors);
    for (size_t i = 0; i < call.size(); ++i) {
      PyTuple_SET_ITEM(call.ptr(), i, Py_NewRef(i ? operands[plan.tensors + i - 1] : plan.run.ptr()));
    }
    places[0] = call.ptr();
    return picked(stolen(PyObject_Vectorcall(plan.record.ptr(), places, 1 + plan.tensors, nullptr)), plan.output);
  }

  py::object function_;
  std::vector<py::object> names_, defaults_;
  int positional_, rate_;
  uint32_t sources_ = 0;  // a bit for each position
  const uint64_t number_ = shared->entries++;
};

}  // namespace dx
