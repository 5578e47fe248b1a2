// Stands in for a statically linked library. Its file_local has a namesake in scale.cu.
__global__ void vendor_reduce(float* buffer) { buffer[0] += buffer[1]; }

static __global__ void file_local(float* buffer) { buffer[0] = 3; }

// A device link drops this one.
__global__ void never_launched(float* buffer) { buffer[0] = 4; }

void launch_vendor(float* buffer) {
  vendor_reduce<<<1, 1>>>(buffer);
  file_local<<<1, 1>>>(buffer);
}
