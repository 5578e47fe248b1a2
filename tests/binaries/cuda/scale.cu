// One kernel of each kind of name. PREFIX stands in for a later revision's renaming.
#ifndef PREFIX
#define PREFIX demo
#endif

namespace PREFIX {
namespace common {
template <typename T>
__global__ void scale_buffer_k(T* buffer, T factor) {
  buffer[threadIdx.x] *= factor;
}
}  // namespace common
}  // namespace PREFIX

__device__ __noinline__ float not_a_kernel(float x) { return x * 3; }

extern "C" __global__ void c_linkage(float* buffer) { buffer[0] = not_a_kernel(buffer[1]); }

static __global__ void file_local(float* buffer) { buffer[0] = 1; }

namespace {
__global__ void anonymous(float* buffer) { buffer[0] = 2; }
}  // namespace

void launch(float* floats, double* doubles) {
  PREFIX::common::scale_buffer_k<<<1, 1>>>(floats, 0.5f);
  PREFIX::common::scale_buffer_k<<<1, 1>>>(doubles, 0.5);
  c_linkage<<<1, 1>>>(floats);
  file_local<<<1, 1>>>(floats);
  anonymous<<<1, 1>>>(floats);
}
