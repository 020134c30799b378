// A kernel that spins for a known time, and a reference that times it with no Python near.
//
// As a program: spin MICROSECONDS prints the median between events, and the time of one launch when
// many run back to back, both in ms. As a library, it gives known_kernel.py the same kernel.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <cuda_runtime.h>

#define CHECK(call)                                                    \
  if (cudaError_t status = (call)) {                                   \
    std::fprintf(stderr, "%s: %s\n", #call, cudaGetErrorName(status)); \
    std::exit(1);                                                      \
  }

__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void spin(unsigned long long duration, float* done) {
  const unsigned long long start = nanoseconds();
  while (nanoseconds() - start < duration) {
  }
  *done = 1;
}

extern "C" int launch_spin(cudaStream_t stream, unsigned long long duration, float* done) {
  spin<<<1, 1, 0, stream>>>(duration, done);
  return cudaGetLastError();
}

int main(int argc, char** argv) {
  const double microseconds = argc == 2 ? std::atof(argv[1]) : 0;
  if (microseconds <= 0) {
    std::fprintf(stderr, "usage: spin MICROSECONDS\n");
    return 2;
  }
  const int count = std::clamp(static_cast<int>(5e5 / microseconds), 20, 200);
  float* done;
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  CHECK(cudaMalloc(&done, sizeof(float)));
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  CHECK(cudaError_t(launch_spin(stream, microseconds * 1000, done)));
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  std::vector<cudaEvent_t> events(2 * count + 2);
  for (cudaEvent_t& event : events) CHECK(cudaEventCreate(&event));

  // Each batch waits behind 50 ms of spinning, so that all of it is queued before any of it runs.
  CHECK(cudaError_t(launch_spin(stream, 50'000'000, done)));
  CHECK(cudaGraphLaunch(replay, stream));
  for (int i = 0; i < count; ++i) {
    CHECK(cudaEventRecord(events[2 * i], stream));
    CHECK(cudaGraphLaunch(replay, stream));
    CHECK(cudaEventRecord(events[2 * i + 1], stream));
  }
  CHECK(cudaStreamSynchronize(stream));
  CHECK(cudaError_t(launch_spin(stream, 50'000'000, done)));
  CHECK(cudaEventRecord(events[2 * count], stream));
  for (int i = 0; i < count; ++i) CHECK(cudaGraphLaunch(replay, stream));
  CHECK(cudaEventRecord(events[2 * count + 1], stream));
  CHECK(cudaStreamSynchronize(stream));

  std::vector<float> times(count + 1);
  for (int i = 0; i <= count; ++i) {
    CHECK(cudaEventElapsedTime(&times[i], events[2 * i], events[2 * i + 1]));
  }
  std::sort(times.begin(), times.begin() + count);
  std::printf("%.6f %.6f\n", times[count / 2], times[count] / count);
}
