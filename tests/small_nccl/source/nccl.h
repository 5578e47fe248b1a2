// The part of NCCL's interface that Horovod compiles against. No release has this version.
#pragma once
#include <cuda_runtime.h>
#include <stddef.h>

#define NCCL_MAJOR 2
#define NCCL_VERSION_CODE 29907
#define NCCL_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))

typedef struct ncclComm* ncclComm_t;
typedef struct { char bytes[128]; } ncclUniqueId;
typedef enum { ncclSuccess, ncclInvalidUsage = 5 } ncclResult_t;
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg } ncclRedOp_t;
typedef enum {
  ncclInt8, ncclChar = 0, ncclUint8, ncclInt32, ncclInt64 = 4,
  ncclFloat16 = 6, ncclFloat32, ncclFloat64
} ncclDataType_t;

#define NCCL_DATA size_t, ncclDataType_t
#define NCCL_QUEUE ncclComm_t, cudaStream_t
#define NCCL_CALLS(EACH)                                                    \
  EACH(ncclGetUniqueId, ncclUniqueId*)                                      \
  EACH(ncclCommInitRank, ncclComm_t*, int, ncclUniqueId, int)               \
  EACH(ncclCommDestroy, ncclComm_t)                                         \
  EACH(ncclCommAbort, ncclComm_t)                                           \
  EACH(ncclCommGetAsyncError, ncclComm_t, ncclResult_t*)                    \
  EACH(ncclGroupStart, void)                                                \
  EACH(ncclGroupEnd, void)                                                  \
  EACH(ncclAllReduce, const void*, void*, NCCL_DATA, ncclRedOp_t, NCCL_QUEUE)     \
  EACH(ncclReduceScatter, const void*, void*, NCCL_DATA, ncclRedOp_t, NCCL_QUEUE) \
  EACH(ncclReduce, const void*, void*, NCCL_DATA, ncclRedOp_t, int, NCCL_QUEUE)   \
  EACH(ncclAllGather, const void*, void*, NCCL_DATA, NCCL_QUEUE)            \
  EACH(ncclBroadcast, const void*, void*, NCCL_DATA, int, NCCL_QUEUE)       \
  EACH(ncclBcast, void*, NCCL_DATA, int, NCCL_QUEUE)                        \
  EACH(ncclSend, const void*, NCCL_DATA, int, NCCL_QUEUE)                   \
  EACH(ncclRecv, void*, NCCL_DATA, int, NCCL_QUEUE)
#define NCCL_DECLARE(name, ...) ncclResult_t name(__VA_ARGS__);

extern "C" {
ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t);
NCCL_CALLS(NCCL_DECLARE)
}
