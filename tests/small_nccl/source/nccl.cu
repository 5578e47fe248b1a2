// Tells its version, has one kernel, and refuses to communicate.
#include "nccl.h"

__global__ void add_into(float* sum, const float* part) { sum[threadIdx.x] += part[threadIdx.x]; }

void launch_add(float* sum, const float* part, int count) { add_into<<<1, count>>>(sum, part); }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "this NCCL cannot communicate"; }

#define REFUSE(name, ...) \
  ncclResult_t name(__VA_ARGS__) { return ncclInvalidUsage; }
NCCL_CALLS(REFUSE)
