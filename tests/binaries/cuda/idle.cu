// A whole module that nothing launches.
__global__ void idle(float* buffer) { buffer[0] = 5; }
