// A GPU that computes nothing. Preloaded, this file stands in for libcudart, libcuda and cuBLAS.
//
// Device memory is only addresses, a kernel is only counted, and every value that comes back to the host reads 0.
// `run` adds a stub that returns success for each function that is not defined here.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

long launches, waits, replays, captures, unaligned;  // steps.py reads these

// ── The cards ──

typedef struct {
  const char *name;
  int capability, multiprocessors, threads, shared;  // threads of a multiprocessor, and bytes of shared memory
  size_t mib;                                        // the memory that CUDA's own context leaves
} Card;

static const Card CARDS[] = {
    {"h100", 90, 132, 2048, 232448, 80384},
    {"a100", 80, 108, 2048, 166912, 80384},
    {"4090", 89, 128, 1536, 101376, 23552},
    {"t4", 75, 40, 1024, 65536, 14848},
};

static Card card(void) {
  static Card found;
  for (int i = 0; !found.name; i++)
    if (!strcmp(CARDS[i].name, getenv("NULL_GPU_CARD"))) found = CARDS[i];
  return found;
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 1 << 22;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card().threads;
    case cudaDevAttrComputeCapabilityMajor: return card().capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return card().capability % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared;
    default: return 1;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
  Card c = card();
  *p = (struct cudaDeviceProp){
      .major = c.capability / 10, .minor = c.capability % 10, .totalGlobalMem = c.mib << 20,
      .multiProcessorCount = c.multiprocessors, .maxThreadsPerMultiProcessor = c.threads,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = c.shared, .sharedMemPerMultiprocessor = c.shared + 1024,
      .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .maxBlocksPerMultiProcessor = 32,
      .warpSize = 32, .l2CacheSize = 1 << 22, .memoryBusWidth = 5120};
  sprintf(p->name, "null %s", c.name);
  return 0;
}

// ── Answers that need no state. `ANSWER` writes one through the function's first argument ──

static long handles = 4096;
#define HANDLE ((void *)(handles += 64))
#define ANSWER(function, type, value, ...) int function(type *answer, ##__VA_ARGS__) { *answer = value; return 0; }
#define RUNTIME_ANSWER(function, type, value, ...) \
  cudaError_t function(type *answer, ##__VA_ARGS__) { *answer = value; return 0; }

RUNTIME_ANSWER(cudaGetDeviceCount, int, 1)
RUNTIME_ANSWER(cudaGetDevice, int, 0)
RUNTIME_ANSWER(cudaDriverGetVersion, int, 13000)
RUNTIME_ANSWER(cudaRuntimeGetVersion, int, 13000)
RUNTIME_ANSWER(cudaDeviceGetAttribute, int, attribute(which), enum cudaDeviceAttr which, int device)
RUNTIME_ANSWER(cudaEventElapsedTime, float, 20, cudaEvent_t start, cudaEvent_t end)
RUNTIME_ANSWER(cudaEventCreateWithFlags, cudaEvent_t, HANDLE, unsigned flags)
RUNTIME_ANSWER(cudaStreamCreateWithPriority, cudaStream_t, HANDLE, unsigned flags, int priority)
RUNTIME_ANSWER(cudaGraphInstantiateWithFlags, cudaGraphExec_t, HANDLE, cudaGraph_t graph, unsigned long long flags)
RUNTIME_ANSWER(cudaHostAlloc, void *, calloc(size, 1), size_t size, unsigned flags)
RUNTIME_ANSWER(cudaPointerGetAttributes, struct cudaPointerAttributes, (struct cudaPointerAttributes){}, const void *p)
RUNTIME_ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2, const void *f, int b, size_t s, unsigned g)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuCtxGetDevice, int, 0)
ANSWER(cuCtxGetCurrent, void *, &handles)
ANSWER(cuDriverGetVersion, int, 13000)
ANSWER(cuDeviceGetAttribute, int, attribute(which), int which)
ANSWER(cuModuleLoad, void *, HANDLE)
ANSWER(cuModuleLoadData, void *, HANDLE)
ANSWER(cuModuleGetFunction, void *, module, void *module)
ANSWER(cuFuncGetAttribute, int, which == 0 ? 1024 : which == 4 ? 32 : 0, int which)  // its threads, and its registers
ANSWER(cublasCreate_v2, void *, HANDLE)
ANSWER(__cudaGetKernel, const void *, kernel, const void *kernel)

void **__cudaRegisterFatBinary(void *binary) { return HANDLE; }
int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0, *high = -3; return 0; }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *kernel) {
  int built_for = card().capability == 89 ? 86 : card().capability;  // torch has no kernels of its own for 8.9
  *a = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = built_for,
                                   .binaryVersion = built_for, .maxDynamicSharedSizeBytes = card().shared};
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *missing) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (missing) *missing = !*function;
  return 0;
}

// ── Errors, and graph capture. As on a real card, a wait or a copy from the host spoils a capture ──

static __thread int last_error;
static cudaStream_t capturing;
static int spoiled;

static int fail(int error) { return last_error = error; }
static int spoil(int error) { spoiled = 1; return fail(error); }
static int wait_for_device(void) { waits++; return capturing ? spoil(cudaErrorStreamCaptureUnsupported) : 0; }
static int enqueue(cudaStream_t stream) {  // work on another stream would be missing from the graph
  return capturing && stream != capturing ? spoil(cudaErrorStreamCaptureImplicit) : 0;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { replays++; return 0; }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capturing = stream, spoiled = 0, captures++;
  return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capturing = 0, *graph = spoiled ? 0 : HANDLE;
  return spoiled ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (!stream || stream != capturing) *status = cudaStreamCaptureStatusNone;
  return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = captures;
  if (graph) *graph = (void *)handles;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// ── Memory. Host code that touches it crashes, as it would on a real card ──

static struct { char *start; size_t size; } blocks[1 << 16];
static size_t block_count, used;

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { *total = card().mib << 20, *free = *total - used; return 0; }

cudaError_t cudaMalloc(void **start, size_t size) {
  if (used + size > card().mib << 20) return fail(cudaErrorMemoryAllocation);
  *start = mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  blocks[block_count].start = *start, blocks[block_count++].size = size, used += size;
  return 0;
}

cudaError_t cudaFree(void *start) {
  for (int i = 0; i < block_count; i++)
    if (blocks[i].start == start) {
      munmap(start, blocks[i].size);
      used -= blocks[i].size, blocks[i] = blocks[--block_count];
    }
  return 0;
}

int cuPointerGetAttribute(void **answer, int which, char *pointer) {  // how Triton finds a tensor on the CPU
  *answer = pointer;
  for (int i = 0; i < block_count; i++)
    if (blocks[i].start <= pointer && pointer <= blocks[i].start + blocks[i].size) return 0;
  return cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) { launches++; return enqueue(stream); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  if (kind == cudaMemcpyDeviceToDevice) launches++;
  else if (capturing) return spoil(cudaErrorStreamCaptureUnsupported);
  return enqueue(stream);
}

// ── Kernels: torch's own through the runtime, and Triton's through the driver ──

typedef struct { dim3 grid, block; unsigned shared; cudaStream_t stream; } Launch;

static int launch(Launch l) {
  launches++;
  int grid_fits = l.grid.x && l.grid.y && l.grid.z && l.grid.x < 1u << 31 && l.grid.y <= 65535 && l.grid.z <= 65535;
  int block_fits = l.block.x * l.block.y * l.block.z <= 1024 && l.shared <= card().shared;
  return grid_fits && block_fits ? enqueue(l.stream) : fail(cudaErrorInvalidConfiguration);
}

static __thread Launch pushed;  // kernel<<<...>>>() stores its configuration, and reads it back

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = (Launch){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return 0;
}

cudaError_t cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t stream) {
  return launch((Launch){grid, block, shared, stream});
}

int __cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t stream) {
  return launch((Launch){grid, block, shared, stream});
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **args) {
  return launch((Launch){c->gridDim, c->blockDim, c->dynamicSmemBytes, c->stream});
}

int cuLaunchKernelEx(Launch *l) { return launch(*l); }

int cuLaunchKernel(void *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, cudaStream_t stream) {
  return launch((Launch){{gx, gy, gz}, {bx, by, bz}, shared, stream});
}

// ── cuBLAS. Its fast 16-bit kernels need leading dimensions that are multiples of 8 ──

int cublasLtMatmul(void) { launches++; return 0; }
int cublasSgemm_v2(void) { launches++; return 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

int cublasGemmEx(void *handle, int a_turned, int b_turned, int m, int n, int k, void *alpha, void *a, int a_type,
                 int lda, void *b, int b_type, int ldb, void *beta, void *c, int c_type, int ldc) {
  launches++;
  unaligned += (lda | ldb | ldc) % 8 && (long)m * n * k > 1e9;
  return 0;
}
