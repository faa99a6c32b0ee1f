// Runs one instruction set's kernels on fixed inputs and writes the results to standard output, each as a line
// "name dtype bytes" and then that many bytes. It needs no Python, so it can run under an emulator.
#include <cstdio>
#include <string>
#include <vector>

#include "cpu/kernels.cpp"

using namespace dx;
using namespace dx::DX_ISA;

constexpr int64_t kRows = 70, kWidth = 303, kSize = kRows * kWidth;
constexpr Keys kKeys = {{0xFEDCBA9876543210, 0xFFFFFFFFFFFFFFFF}, nullptr, false};
constexpr uint32_t kThreshold = 1288490188;

template <class T>
void print(const std::string& name, const char* dtype, const std::vector<T>& values) {
  printf("%s %s %zu\n", name.c_str(), dtype, values.size() * sizeof(T));
  fwrite(values.data(), sizeof(T), values.size(), stdout);
}

NoiseCall noise_call(const void* x, void* out, Dtype dtype, Geometry geometry) {
  NoiseCall call{out, dtype, kKeys, Distribution::bernoulli, kThreshold, {0, 1.375, -0.0, -0.0}, geometry, {}, {}, {}};
  call.x = {x, dtype, 0, 1, {kSize}, {1}};
  return call;
}

// Every tensor is x, and every parameter its first row. The gain is a power of two, so that the sum is exact.
template <class T>
void run_add_norm(const std::vector<T>& x, Dtype dtype, const char* type) {
  std::vector<T> out(kSize), sum(kSize), for_x(kSize), for_residual(kSize);
  std::vector<typename MathFor<T>::Scalar> for_parameters(4 * kWidth);
  const Columns row = {x.data(), dtype};
  NoiseCall noise = noise_call(x.data(), out.data(), dtype, {1, kSize, 1, 1});
  noise.affine.gain_z = 2;
  AddNormCall call = {noise, noise.x, dtype, dtype, dtype, row, row, row, row, kWidth, false, 1e-5};
  kernels.add_norm(call, sum.data(), 2);
  call.noise.out = sum.data();
  kernels.add_norm_backward(call, {x.data(), for_x.data(), for_residual.data(), for_parameters.data(), 4}, 2);
  print("exact", type, sum);
  for (const auto& result : {out, for_x, for_residual}) print("norm", type, result);
  for (auto& total : for_parameters) total /= kRows * 16;  // to the size of the other results, for their tolerance
  print("norm", sizeof(T) == 8 ? "float64" : "float32", for_parameters);
}

template <class T>
void run(Dtype dtype, const char* type) {
  using M = MathFor<T>;
  std::vector<T> x(kSize), out(2 * kSize);
  for (int64_t i = 0; i < kSize; ++i) store_part(&x[i], typename M::Float{} + float(i * 37 % 255 - 127) / 32, 1);

  for (int distribution = 0; distribution < 3; ++distribution) {
    for (Geometry geometry : {Geometry{2, kSize, 1, 1}, {2, kSize, kWidth, 1}, {2, kSize, 7, kWidth}}) {
      NoiseCall call = noise_call(x.data(), out.data(), dtype, geometry);
      call.distribution = Distribution(distribution);
      if (geometry.repeat == 7) {  // also a transposed input, and a window of a larger mask
        call.x = {x.data(), dtype, 0, 2, {kWidth, kRows}, {kRows, 1}};
        call.window = {true, 13, {{kWidth, 5}, {1, 0}, {1, 0}}};
      }
      kernels.noise(call, 2);
      print(distribution == 0 ? "exact" : "noise", type, out);
    }
  }
  for (int activation = 1; activation < 5; ++activation) {
    for (bool backward : {false, true}) {
      NoiseCall call = noise_call(x.data(), out.data(), dtype, {1, kSize, 1, 1});
      call.fusion = {x.data(), kWidth, Activation(activation), backward, call.x};
      kernels.noise(call, 2);
      print("fused", type, out);
    }
  }

  run_add_norm(x, dtype, type);

  // Sums of these inputs are exact in float32, whatever their order.
  const char* wide = sizeof(T) == 8 ? "float64" : "float32";
  std::vector<typename M::Scalar> y(kRows * 9), grad_x(kSize), grad_weight(9 * kWidth), grad_bias(9);
  const Connections call = {x.data(), x.data(), x.data(), dtype, kKeys, kThreshold, 2, kRows, kWidth, 9};
  kernels.dropconnect(call, {y.data(), 1}, 2);
  kernels.dropconnect_backward(call, {x.data(), {grad_x.data(), 1}, {grad_weight.data(), 1}, grad_bias.data()}, 2);
  for (const auto& result : {y, grad_x, grad_weight, grad_bias}) print("exact", wide, result);
}

// Five samples, with the classes innermost or not.
void run_softmax(int64_t outer, int64_t classes, int64_t inner) {
  const int64_t size = outer * classes * inner;
  std::vector<float> logits(5 * size), origin(size);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = float(i * 37 % 255) / 32;
  std::vector<double> sums(size), squares(size), entropy(outer * inner);
  std::vector<int32_t> votes(size);
  const SoftmaxSums totals = {outer, classes, inner, origin.data(), sums.data(), squares.data(), entropy.data(),
                              votes.data()};
  kernels.softmax_moments({totals, logits.data(), 5, {size, classes * inner, inner, 1}, true}, 2);
  std::vector<float> mean(size), std(size), scores(4 * outer * inner);
  kernels.softmax_summary({totals, 5, mean.data(), std.data(), scores.data(), false}, 2);
  for (const auto& result : {mean, std, scores}) print("softmax", "float32", result);
  for (const auto& result : {sums, squares, entropy}) print("softmax", "float64", result);
  print("exact", "int32", votes);
}

// Three heads, with several tiles of queries and blocks of keys. The inputs are overlapping parts of one array.
template <class T>
void run_attention(Dtype dtype, const char* type) {
  using A = AttentionCall;
  using Scalar = typename MathFor<T>::Scalar;
  constexpr int64_t kHeads = 3, kLength = 203, kHeadWidth = 53, kCount = kHeads * kLength * kHeadWidth;
  std::vector<T> x(2 * kCount);
  const typename MathFor<T>::Float zeros{};
  for (size_t i = 0; i < x.size(); ++i) store_part(&x[i], zeros + float(i * 37 % 251) / 128 - 1, 1);
  for (bool causal : {false, true}) {
    A call{};
    call.batch_rank = call.group = 1, call.batch_sizes[0] = call.heads = call.heads_per_sample = kHeads;
    call.queries = call.keys = kLength, call.width = call.value_width = kHeadWidth, call.causal = causal;
    call.scale = 0.125, call.dropout_keys = kKeys, call.threshold = kThreshold, call.gain = 1;
    const auto give = [&](A::Operand operand, auto* data, int64_t columns) {
      const int64_t size = sizeof *data;
      call.first_head[operand] = {reinterpret_cast<char*>(data), columns * size, size, dtype};
      call.batch_strides[0][operand] = kLength * columns * size;
    };
    std::vector<T> out(kCount), grad_query(kCount), grad_k(kCount), grad_v(kCount);
    std::vector<Scalar> stats(2 * kHeads * kLength), exact_out(kCount, 0.25);
    for (A::Operand input : {A::query, A::k, A::v, A::grad_out}) give(input, &x[7 * input], kHeadWidth);
    if (!causal) give(A::mask, &x[0], kLength), call.batch_strides[0][A::mask] = 0;
    give(A::out, &out[0], kHeadWidth), give(A::stats, &stats[0], 2);
    kernels.attention(call, 2);
    give(A::exact_out, &exact_out[0], kHeadWidth);  // the real output's last bit depends on the instruction set
    call.first_head[A::exact_out].dtype = dtype == Dtype::float64 ? dtype : Dtype::float32;
    give(A::grad_query, &grad_query[0], kHeadWidth), give(A::grad_k, &grad_k[0], kHeadWidth);
    give(A::grad_v, &grad_v[0], kHeadWidth);
    kernels.attention_backward(call, 2);
    for (const auto& result : {out, grad_query, grad_k, grad_v}) print("attention", type, result);
  }
}

int main() {
  run_attention<float>(Dtype::float32, "float32");
  run_attention<double>(Dtype::float64, "float64");
  run_attention<Half>(Dtype::float16, "float16");
  run_attention<BFloat16>(Dtype::bfloat16, "bfloat16");
  run_softmax(37, 3, 1);
  run_softmax(9, 101, 1);
  run_softmax(2, 5, 43);
  run<float>(Dtype::float32, "float32");
  run<double>(Dtype::float64, "float64");
  run<Half>(Dtype::float16, "float16");
  run<BFloat16>(Dtype::bfloat16, "bfloat16");
}
