// Takes the gradients of gdn_recurrence_backward.cu back through the norms of q and k, SiLU and the convolution.
//
// A warp walks one head of a tile of tokens from its end. It starts kHistory tokens past the tile, whose outputs
// also read the tile's inputs. For a value head, it also sums what the gradients of the gates are made of.
#include "activations.cuh"
#include "gdn_batch.cuh"

using namespace kernel_routes;
using namespace kernel_routes::gdn;

using Element = Choose<FP16, Fp16, Bf16>;
using Channels = Floats<kLaneChannels>;

// Of a token and value head.
struct alignas(8) GateSums {
  float of_beta;
  float decay_step;  // The gradient of the log of the decay, less that of the sequence's next token.
};

struct Arguments {
  Workspace workspace;
  Matrix qkv;
  const u16* conv_weight;  // May be null.
  const int* positions;    // Of each token in its sequence, or -1 for padding.
  const float *e, *du, *dq, *dk_added, *dk_subtracted;
  u16* of_qkv;                  // Dense.
  Floats<kTaps>* of_weight;     // [tiles][channels]
  GateSums* gate_sums;          // [tokens][value heads]
  float scale;
};

__device__ float dot(const Channels& x, const Channels& y) {
  float sum = 0;
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) sum = fmaf(x[c], y[c], sum);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return sum;
}

__device__ Channels read(const float* head) { return reinterpret_cast<const Channels*>(head)[lane_id()]; }

// The gradient of a head of q or k, from those of its unit vector in each of its value heads.
__device__ Channels through_norm(const Arguments& arguments, int token, int head, const Channels& y) {
  const Workspace& workspace = arguments.workspace;
  const bool is_query = head < workspace.key_heads;
  const int group = workspace.value_heads / workspace.key_heads;
  Channels gradient{};
  for (int member = 0; member < group; ++member) {
    const i64 place = (i64(token) * workspace.value_heads + head % workspace.key_heads * group + member) * kHeadSize;
    const Channels added = read((is_query ? arguments.dq : arguments.dk_added) + place);
    const Channels subtracted = is_query ? Channels{} : read(arguments.dk_subtracted + place);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) gradient[c] += added[c] - subtracted[c];
  }
  const float inverse = rsqrtf(dot(y, y) + kNormEps);
  const float along = dot(y, gradient) * inverse * inverse;
  const float factor = is_query ? inverse * arguments.scale : inverse;
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) gradient[c] = factor * fmaf(-along, y[c], gradient[c]);
  return gradient;
}

__device__ Channels of_value(const Arguments& arguments, int token, int value_head, bool writes_sums) {
  const Workspace& workspace = arguments.workspace;
  const float* row = workspace.row(token);
  const i64 index = i64(token) * workspace.value_heads + value_head;
  const Channels du = read(arguments.du + index * kHeadSize);
  const float beta = reinterpret_cast<const Gates*>(row + workspace.gates_offset(value_head))->beta;
  Channels dv;
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) dv[c] = beta * du[c];
  const float of_beta = dot(du, read(arguments.e + index * kHeadSize));
  const float read_out = dot(read(arguments.dq + index * kHeadSize), read(row + workspace.q_offset(value_head)));
  const float written = dot(dv, read(row + workspace.v_offset(value_head)));
  if (writes_sums && lane_id() == 0) arguments.gate_sums[index] = {of_beta, read_out - written};
  return dv;
}

extern "C" __global__ void __launch_bounds__(THREADS) gdn_inputs_backward(const __grid_constant__ Arguments arguments) {
  const Matrix& qkv = arguments.qkv;
  const int head = blockIdx.y * (THREADS / kLanes) + warp_id();
  const int value_head = head - 2 * arguments.workspace.key_heads;
  const int channel = head * kHeadSize + lane_id() * kLaneChannels;
  const int first = blockIdx.x * TILE_TOKENS, end = min(first + TILE_TOKENS, qkv.rows);
  ptx::wait_for_previous_kernel();
  if (head >= arguments.workspace.heads()) return;

  // With no convolution, the newest tap passes its input on.
  float weight[kLaneChannels][kTaps];
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c)
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      weight[c][tap] = arguments.conv_weight ? Element::widen(arguments.conv_weight[(channel + c) * kTaps + tap]) : tap == kHistory;

  Floats<kTaps> of_weight[kLaneChannels] = {};
  Channels of_inputs[kTaps] = {};  // Of the tokens that the current one's taps read.
  for (int token = min(end + kHistory, qkv.rows) - 1; token >= first; --token) {
    const int position = arguments.positions[token];
    if (position >= 0) {
      Channels x[kTaps] = {}, sums{}, shares, y;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (position < kHistory - tap) continue;
        const Quad row = *reinterpret_cast<const Quad*>(qkv.data + (token - kHistory + tap) * qkv.stride + channel);
#pragma unroll
        for (int c = 0; c < kLaneChannels; ++c) {
          x[tap][c] = Element::widen(row[c]);
          sums[c] = fmaf(weight[c][tap], x[tap][c], sums[c]);
        }
      }
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
        shares[c] = arguments.conv_weight ? fast_sigmoid(sums[c]) : 1;
        y[c] = sums[c] * shares[c];
      }
      const Channels of_y = value_head < 0 ? through_norm(arguments, token, head, y) : of_value(arguments, token, value_head, token < end);
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
        const float of_sum = of_y[c] * fmaf(y[c], 1 - shares[c], shares[c]);
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          if (position >= kHistory - tap) of_inputs[tap][c] = fmaf(weight[c][tap], of_sum, of_inputs[tap][c]);
          if (token < end) of_weight[c][tap] = fmaf(x[tap][c], of_sum, of_weight[c][tap]);
        }
      }
    }

    u16 rounded[kLaneChannels];
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) rounded[c] = Element::round(of_inputs[kHistory][c]);
    if (token < end) *reinterpret_cast<Quad*>(arguments.of_qkv + i64(token) * qkv.columns + channel) = Quad::of(rounded);
#pragma unroll
    for (int tap = kHistory; tap > 0; --tap) of_inputs[tap] = of_inputs[tap - 1];
    of_inputs[0] = {};
  }
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) arguments.of_weight[i64(blockIdx.x) * qkv.columns + channel + c] = of_weight[c];
}
