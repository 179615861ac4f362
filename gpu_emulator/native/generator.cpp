// Reads the one flag of torch's CUDA generator that Python cannot. It is loaded after torch.

#include <ATen/cuda/CUDAGeneratorImpl.h>

// What each of cuDNN's RNNs asks before it drops out.
extern "C" bool emulator_take_rnn_restart(at::CUDAGeneratorImpl* generator) {
  return generator->reset_rnn_state();
}
