// NCCL's calls that are not emulated. Left to the real library, they would crash on our
// communicators.

#include <cstdio>

constexpr int kInvalidUsage = 5;

#define UNSUPPORTED(name)                                    \
  extern "C" int name() {                                    \
    fputs("Emulated NCCL does not have " #name ".\n", stderr); \
    return kInvalidUsage;                                    \
  }

UNSUPPORTED(ncclSend)
UNSUPPORTED(ncclRecv)
UNSUPPORTED(ncclReduce)
UNSUPPORTED(ncclGather)
UNSUPPORTED(ncclAlltoAll)
UNSUPPORTED(ncclCommSplit)
UNSUPPORTED(ncclCommRegister)
UNSUPPORTED(ncclRedOpCreatePreMulSum)
