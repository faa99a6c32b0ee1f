// Turns Python's arguments into a call of the attention kernels. dropout_ext/_ops/attention.py describes them.
#pragma once

#include "../attention_call.h"
#include "tensor.h"

namespace dx {

// Checks that `tensor` has a rows x columns matrix for each head, and notes where they are. Only the mask and its
// gradient may broadcast.
inline void read_operand(const Tensor& tensor, const Tensor& query, AttentionCall::Operand operand, Dtype dtype,
                         int64_t rows, int64_t columns, AttentionCall& call) {
  using A = AttentionCall;
  const bool broadcasts = operand == A::mask || operand == A::grad_mask;
  const int rank = query.rank(), lacking = rank - tensor.required(broadcasts ? -1 : rank).rank();
  if (lacking < 0) tensor.fail("has more dimensions than query");
  const auto stride = [&](int dim, int64_t wanted) -> int64_t {
    const int64_t size = dim < lacking ? 1 : tensor.size(dim - lacking);
    if (size != wanted && !(broadcasts && size == 1)) {
      tensor.fail("has size " + std::to_string(size) + " instead of " + std::to_string(wanted) + " in dimension " +
                  std::to_string(dim - rank));
    }
    return size == 1 ? 0 : tensor.stride(dim - lacking) * tensor.element_size();
  };
  for (int dim = 0; dim < rank - 2; ++dim) {
    const bool is_grouped = dim == rank - 3 && A::is_grouped(operand);
    call.batch_strides[dim][operand] = stride(dim, query.size(dim) / (is_grouped ? call.group : 1));
  }
  const dlpack::Type type = operand == A::mask && call.mask_is_boolean ? kBool : type_of(dtype);
  call.first_head[operand] = {static_cast<char*>(tensor.strided(query, type)), stride(rank - 2, rows),
                              stride(rank - 1, columns), dtype};
  if (columns == 1) call.first_head[operand].column_stride = tensor.element_size();
}

// `tensors` is a tuple in the order of AttentionCall::Operand, which for the forward kernel ends with `exact_out`.
inline AttentionCall read_attention_call(const Tensor& query, py::handle tensors, py::handle key, uint32_t threshold,
                                         double gain, bool causal, double scale, bool sampled) {
  using A = AttentionCall;
  const auto object = [&](A::Operand operand) { return PyTuple_GET_ITEM(tensors.ptr(), operand); };
  const bool is_backward = PyTuple_GET_SIZE(tensors.ptr()) == A::kOperands;
  const int rank = query.required().rank();
  if (rank < 2 + sampled || rank > 2 + A::kMostBatchDimensions) query.fail("has too few or too many dimensions");
  const Tensor k(object(A::k), "key"), v(object(A::v), "value"), mask(object(A::mask), "attn_mask");

  A call{};
  call.batch_rank = greater(rank - 2, 1), call.batch_sizes[0] = call.heads = 1;
  for (int dim = 0; dim < rank - 2; ++dim) call.heads *= call.batch_sizes[dim] = query.size(dim);
  call.queries = query.size(rank - 2), call.width = query.size(rank - 1);
  call.keys = k.required(rank).size(rank - 2), call.value_width = v.required(rank).size(rank - 1);
  call.group = rank > 2 ? query.size(rank - 3) / k.size(rank - 3) : 1;
  if (rank > 2 && query.size(rank - 3) % k.size(rank - 3)) k.fail("has heads that do not divide those of query");
  if (double(call.heads) * double(call.queries) * double(call.keys) >= 0x1p62) {
    query.fail("and key have to give fewer than 2**62 weights");
  }
  const int64_t samples = sampled ? query.size(0) : 1;
  call.heads_per_sample = call.heads / samples;
  call.dropout_keys = read_keys(key, query, samples);
  call.threshold = threshold, call.gain = gain, call.causal = causal, call.scale = scale;

  const Dtype dtype = query.dtype(), wide = dtype == Dtype::float64 ? dtype : Dtype::float32;
  read_operand(query, query, A::query, dtype, call.queries, call.width, call);
  read_operand(k, query, A::k, dtype, call.keys, call.width, call);
  read_operand(v, query, A::v, dtype, call.keys, call.value_width, call);
  if (mask) {
    call.mask_is_boolean = mask.is(kBool);
    const Dtype mask_dtype = mask.is(type_of(Dtype::float32)) ? Dtype::float32 : dtype;
    read_operand(mask, query, A::mask, mask_dtype, call.queries, call.keys, call);
  }
  const auto read = [&](A::Operand operand, const char* name, Dtype type, int64_t rows, int64_t columns, bool written) {
    const Tensor tensor(object(operand), name);
    if (!tensor && (is_backward ? operand > A::grad_out : operand == A::exact_out)) return;  // it is not wanted
    read_operand(tensor, query, operand, type, rows, columns, call);
    if (written && call.first_head[operand].column_stride != tensor.element_size()) {
      tensor.fail("needs contiguous rows");
    }
  };
  if (!is_backward) read(A::out, "the output", dtype, call.queries, call.value_width, true);
  read(A::exact_out, "the kept output", wide, call.queries, call.value_width, !is_backward);
  read(A::stats, "the rows' statistics", wide, call.queries, 2, !is_backward);
  if (is_backward) {
    read(A::grad_out, "grad_out", dtype, call.queries, call.value_width, false);
    read(A::grad_query, "the gradient of query", dtype, call.queries, call.width, true);
    read(A::grad_k, "the gradient of key", dtype, call.keys, call.width, true);
    read(A::grad_v, "the gradient of value", dtype, call.keys, call.value_width, true);
    read(A::grad_mask, "the gradient of attn_mask", wide, call.queries, call.keys, true);
  }
  return call;
}

// How many elements the noise kernel would get through in the time of this call.
inline int64_t elements_of_equal_cost(const AttentionCall& call) {
  const double products = double(call.heads * call.queries * call.keys) * double(call.width + call.value_width);
  return int64_t(lesser(products / 16, 0x1p62));
}

}  // namespace dx
