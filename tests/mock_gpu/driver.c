/* A mock of the CUDA runtime, driver and cuBLAS, whose kernels do nothing.
 *
 * Preloaded, it lets PyTorch's real CUDA dispatch, allocator, autocast, Inductor and Triton run without a GPU.
 * It counts what they ask for. It shows no value and no speed.
 * Only the calls that must answer something are here. driver.py adds all others, which just report success.
 */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* These are read and set from Python. */
long mock_kernels, mock_matrix_calls, mock_syncs;
long mock_is_stuck; /* The default stream waits for a rank that is gone. */

static void count(long *counter) { __sync_fetch_and_add(counter, 1); }

static int new_handle(void *handle) {
    static uintptr_t last = 0x1000;
    *(uintptr_t *)handle = __sync_add_and_fetch(&last, 16);
    return 0;
}

/* ---- The card, which MOCK_GPU names ---- */

typedef struct {
    const char *key, *name;
    int major, minor, processors, shared_bytes;
    double gib;
} Card;

static const Card CARDS[] = {
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 232448, 79},
    {"t4", "Tesla T4", 7, 5, 40, 65536, 15},
    {"v100", "Tesla V100-SXM2-16GB", 7, 0, 80, 98304, 16},
    {"b200", "NVIDIA B200", 10, 0, 148, 232448, 178},
    {"rtx-5090", "NVIDIA GeForce RTX 5090", 12, 0, 170, 101376, 31},
};

static const Card *card(void) {
    for (size_t i = 0; i < sizeof CARDS / sizeof *CARDS; i++)
        if (!strcmp(CARDS[i].key, getenv("MOCK_GPU"))) return &CARDS[i];
    abort();
}

static size_t total_bytes(void) { return card()->gib * (1 << 30); }

static int attribute(CUdevice_attribute which) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card()->major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card()->minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card()->processors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card()->shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    default: return 1024;
    }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .major = card()->major,
        .minor = card()->minor,
        .totalGlobalMem = total_bytes(),
        .multiProcessorCount = card()->processors,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = card()->shared_bytes,
        .sharedMemPerMultiprocessor = card()->shared_bytes,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .l2CacheSize = 1 << 22,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    strcpy(properties->name, card()->name);
    return 0;
}

/* The runtime numbers its attributes as the driver does. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    return *value = attribute((CUdevice_attribute)which), 0;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    return *value = attribute(which), 0;
}
cudaError_t cudaGetDeviceCount(int *number) { return *number = 1, 0; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)16, 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "mock error";
}
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "mock error", 0; }

/* ---- Memory: address space that is hardly ever touched, and runs out when the card's would ---- */

#define PAGE 4096
#define SCALAR_BYTES 64
static size_t used_bytes;

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    if (used_bytes + bytes > total_bytes()) return cudaErrorMemoryAllocation;
    char *block = mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (block == MAP_FAILED) return cudaErrorMemoryAllocation;
    *(size_t *)block = bytes; /* A page before the block remembers its size. */
    used_bytes += bytes;
    return *pointer = block + PAGE, 0;
}

cudaError_t cudaFree(void *pointer) {
    if (!pointer) return 0;
    size_t *header = (size_t *)((char *)pointer - PAGE);
    used_bytes -= *header;
    return munmap(header, PAGE + *header);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    return *available = total_bytes() - used_bytes, *total = total_bytes(), 0;
}
cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) { return posix_memalign(pointer, 512, bytes + 1); }
cudaError_t cudaFreeHost(void *pointer) { return free(pointer), 0; }
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    return memset(attributes, 0, sizeof *attributes), 0;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
    return *(CUdeviceptr *)value = pointer, 0;
}

/* Composer sends its counts through the device, so a few scalars are really copied. All else reads back as zeros. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (bytes <= SCALAR_BYTES) memmove(to, from, bytes);
    else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
    return 0;
}

/* ---- Streams, and waiting for them ---- */

static void hang_if(int condition) {
    while (condition) pause();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    hang_if(mock_is_stuck && !stream);
    return count(&mock_syncs), 0;
}
cudaError_t cudaDeviceSynchronize(void) { return cudaStreamSynchronize(NULL); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaStreamSynchronize(NULL); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, NULL), cudaStreamSynchronize(NULL);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return new_handle(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return new_handle(event); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) { return *milliseconds = 1, 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = cudaStreamCaptureStatusNone, 0;
}

/* ---- PyTorch's own kernels, which it registers by name when it is loaded ---- */

#define SLOTS (1 << 18)
typedef struct {
    const void *function;
    const char *name;
    int was_launched;
} Kernel;
static Kernel kernels[SLOTS];

static Kernel *kernel_of(const void *function) {
    size_t slot = (uintptr_t)function / 16 % SLOTS;
    while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % SLOTS;
    return &kernels[slot];
}

void __cudaRegisterFunction(void **binary, const void *function, char *device_function, const char *name) {
    *kernel_of(function) = (Kernel){function, name, 0};
}

/* Whether a kernel whose name contains `part` has been launched. */
int mock_has_launched(const char *part) {
    for (size_t slot = 0; slot < SLOTS; slot++)
        if (kernels[slot].was_launched && kernels[slot].name && strstr(kernels[slot].name, part)) return 1;
    return 0;
}

/* A real launch may have to load the kernel's code, and that waits for the whole device. */
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    hang_if(mock_is_stuck && stream);
    kernel_of(function)->was_launched = 1;
    return count(&mock_kernels), 0;
}

/* `kernel<<<grid, block, shared, stream>>>` hands these over in two calls. */
static __thread cudaStream_t next_stream;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    return next_stream = stream, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    return *stream = next_stream, 0;
}

#if CUDART_VERSION >= 13000 /* It launches by a handle, for which the function's own address will do. */
cudaError_t __cudaGetKernel(cudaKernel_t *handle, const void *function) { return *handle = (cudaKernel_t)function, 0; }
cudaError_t __cudaLaunchKernel(cudaKernel_t handle, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(handle, grid, block, arguments, shared, stream);
}
#endif

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    int version = 10 * card()->major + card()->minor;
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .binaryVersion = version, .ptxVersion = version};
    return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads, size_t shared, unsigned flags) {
    return *blocks = 2, 0;
}

/* ---- Triton's kernels ---- */

CUresult cuModuleLoad(CUmodule *module, const char *path) { return new_handle(module); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return new_handle(module); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return new_handle(function); }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    *value = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
    count(&mock_kernels);
    int fits = grid_y <= 65535 && grid_z <= 65535 && shared <= (unsigned)card()->shared_bytes;
    return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                          config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments, extra);
}

/* ---- cuBLAS ---- */

int cublasCreate_v2(void *handle) { return new_handle(handle); }
int cublasLtCreate(void *handle) { return new_handle(handle); }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    return *found = 1, 0;
}
int cublasLtMatmul() { return count(&mock_matrix_calls), 0; }
int cublasGemmEx() { return count(&mock_matrix_calls), 0; }
int cublasGemmStridedBatchedEx() { return count(&mock_matrix_calls), 0; }
int cublasSgemm_v2() { return count(&mock_matrix_calls), 0; }
int cublasSgemmStridedBatched() { return count(&mock_matrix_calls), 0; }
