// The activations that several kernels share.
#pragma once

#include "ptx.cuh"

namespace kernel_routes {

__device__ inline float fast_sigmoid(float value) { return ptx::reciprocal(1 + ptx::power_of_two(value * -1.44269504f)); }

// GELU in its tanh form is the value times this.
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.044715f;
__device__ inline float gelu_tanh_share(float value) { return fast_sigmoid(kGeluLinear * value * (1 + kGeluCubic * value * value)); }

// The IEEE quotient, as far as 16 bits can tell, for a 16-bit value and a divisor of at least 1. It has no branch.
__device__ inline float divide(float value, float divisor) {
  const float top = value / 4, bottom = divisor / 4;  // So that the reciprocal is a normal number.
  const float inverse = ptx::reciprocal(bottom), quotient = top * inverse, rest = fmaf(-bottom, quotient, top);
  return fabsf(rest) > 0 ? fmaf(rest, inverse, quotient) : quotient;
}

// The activation is rounded before it multiplies `up`, as in Transformers.
template <class Element, bool kGeluTanh>
__device__ inline float activate(float gate) {
  return Element::widen(Element::round(kGeluTanh ? gate * gelu_tanh_share(gate) : divide(gate, 1 + expf(-gate))));
}

// activation(gate) * up. The inputs are gate, up and the output's gradient.
// The outputs are that product, and with kBackward the gradients of gate and up.
template <class Element, bool kGeluTanh, bool kBackward, class Input, class Output>
__device__ void gated_product(Input input, Output output) {
  const float gate = Element::widen(input(0)), up = Element::widen(input(1)), activated = activate<Element, kGeluTanh>(gate);
  output(0) = Element::round(activated * up);
  if constexpr (kBackward) {
    const float gradient = Element::widen(input(2)), share = kGeluTanh ? gelu_tanh_share(gate) : 1 / (1 + expf(-gate));
    const float inner = kGeluTanh ? kGeluLinear * gate * (1 + 3 * kGeluCubic * gate * gate) : gate;
    output(1) = Element::round(gradient * up * (share * (1 + inner * (1 - share))));
    output(2) = Element::round(gradient * activated);
  }
}

}  // namespace kernel_routes
