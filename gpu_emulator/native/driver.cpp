// The little that torch and Ray ask of the CUDA driver and of NVML, and the runtime's calls that
// have nothing to do here. No CUDA header is included, since the arguments do not matter.

#include <cstdio>

extern "C" {

int cudaGetDeviceCount(int* count);
int emulator_num_gpus();
int emulator_launch();
bool emulator_has_context(int device);

int cuInit(unsigned) {
  int count;
  return cudaGetDeviceCount(&count);
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = emulator_has_context(device);
  return 0;
}

int cuCtxGetCurrent(void** context) {
  static char any_context;
  *context = &any_context;
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = emulator_num_gpus();
  return 0;
}

int nvmlDeviceGetName(void*, char* name, unsigned size) {
  snprintf(name, size, "Emulated GPU");
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

#define SUCCEEDS(name) \
  int name() { return 0; }

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)
SUCCEEDS(nvmlDeviceGetHandleByIndex_v2)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2)
SUCCEEDS(cuCtxSetCurrent)

#define LAUNCHES(name) \
  int name() { return emulator_launch(); }

LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cudaLaunchCooperativeKernel)
LAUNCHES(__cudaLaunchKernel)

SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)

SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)
SUCCEEDS(cudaDeviceEnablePeerAccess)

}  // extern "C"
