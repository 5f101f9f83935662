// Compiles only if NVIDIA's headers agree with the numbers that the stand-in for CUPTI uses. When it is
// run, it makes one NVTX range with NVIDIA's own code.

#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
#include <nvtx3/nvToolsExt.h>

#include <type_traits>

#include "cupti_abi.h"

using namespace cupti_abi;

#define SAME(ours, theirs) static_assert(uint64_t{ours} == uint64_t{theirs}, #theirs)

SAME(MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY);
SAME(MEMSET, CUPTI_ACTIVITY_KIND_MEMSET);
SAME(KERNEL, CUPTI_ACTIVITY_KIND_KERNEL);
SAME(CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
SAME(MEMCPY2, CUPTI_ACTIVITY_KIND_MEMCPY2);
SAME(SUCCESS, CUPTI_SUCCESS);
SAME(INVALID_PARAMETER, CUPTI_ERROR_INVALID_PARAMETER);
SAME(MAX_LIMIT_REACHED, CUPTI_ERROR_MAX_LIMIT_REACHED);
SAME(MULTIPLE_SUBSCRIBERS, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
SAME(DRIVER_API, CUPTI_CB_DOMAIN_DRIVER_API);
SAME(API_ENTER, CUPTI_API_ENTER);
SAME(API_EXIT, CUPTI_API_EXIT);
SAME(FLUSH_FORCED, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
SAME(COPY_ID, CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2);
SAME(LAUNCH_ID, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
SAME(QUERY_ID, CUPTI_DRIVER_TRACE_CBID_cuEventQuery);
SAME(TO_GPU, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD);
SAME(FROM_GPU, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH);
SAME(BETWEEN_GPUS, CUPTI_ACTIVITY_MEMCPY_KIND_PTOP);
SAME(CALLBACK_CORRELATION, offsetof(CUpti_CallbackData, correlationId));
SAME(CALLBACK_BYTES, sizeof(CUpti_CallbackData));
SAME(0, offsetof(CUpti_CallbackData, callbackSite));

SAME(CALLBACKS_TABLE, NVTX_ETID_CALLBACKS);
SAME(VERSION_TABLE, NVTX_ETID_VERSIONINFO);
SAME(CORE_MODULE, NVTX_CB_MODULE_CORE);
SAME(CORE2_MODULE, NVTX_CB_MODULE_CORE2);
SAME(LAST_MODULE + 1, NVTX_CB_MODULE_SIZE);
SAME(RANGE_START_A, NVTX_CBID_CORE_RangeStartA);
SAME(RANGE_END, NVTX_CBID_CORE_RangeEnd);
SAME(CORE_FUNCTIONS, NVTX_CBID_CORE_SIZE);

template <typename Record>
constexpr bool has(Fields at) {
    return offsetof(Record, start) == at.start && offsetof(Record, end) == at.end &&
           offsetof(Record, deviceId) == at.device && offsetof(Record, streamId) == at.stream &&
           offsetof(Record, correlationId) == at.correlation && sizeof(Record::correlationId) == 4;
}

template <typename... Record>
constexpr bool are_kernels = ((has<Record>(OF_KERNEL) && offsetof(Record, name) == KERNEL_NAME) && ...);

template <typename... Record>
constexpr bool are_transfers(Fields at) {
    return ((has<Record>(at) && offsetof(Record, bytes) == COPY_BYTES) && ...);
}

// Every version since CUDA 11.
static_assert(are_kernels<CUpti_ActivityKernel4, CUpti_ActivityKernel5, CUpti_ActivityKernel6,
                          CUpti_ActivityKernel7, CUpti_ActivityKernel8, CUpti_ActivityKernel9,
                          CUpti_ActivityKernel10, CUpti_ActivityKernel11, CUpti_ActivityKernel12,
                          CUpti_ActivityKernel13>);
static_assert(are_transfers<CUpti_ActivityMemcpy3, CUpti_ActivityMemcpy4, CUpti_ActivityMemcpy5,
                            CUpti_ActivityMemcpy6, CUpti_ActivityMemcpy7>(OF_MEMCPY));
static_assert(are_transfers<CUpti_ActivityMemset2, CUpti_ActivityMemset3, CUpti_ActivityMemset4,
                            CUpti_ActivityMemset5>(OF_MEMCPY));
static_assert(are_transfers<CUpti_ActivityMemcpyPtoP2, CUpti_ActivityMemcpyPtoP3, CUpti_ActivityMemcpyPtoP4,
                            CUpti_ActivityMemcpyPtoP5>(OF_MEMCPY2));
SAME(COPY_DIRECTION, offsetof(CUpti_ActivityMemcpy7, copyKind));
SAME(COPY_DIRECTION, offsetof(CUpti_ActivityMemcpyPtoP5, copyKind));

#define TAKES(function, ...) static_assert(std::is_same_v<decltype(function), CUptiResult(__VA_ARGS__)>)

TAKES(cuptiSubscribe, CUpti_SubscriberHandle*, void (*)(void*, CUpti_CallbackDomain, uint32_t, const void*), void*);
TAKES(cuptiUnsubscribe, CUpti_SubscriberHandle);
TAKES(cuptiGetCallbackName, CUpti_CallbackDomain, uint32_t, const char**);
TAKES(cuptiEnableCallback, uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, uint32_t);
TAKES(cuptiActivityRegisterCallbacks, void (*)(uint8_t**, size_t*, size_t*),
      void (*)(CUcontext, uint32_t, uint8_t*, size_t, size_t));
TAKES(cuptiActivityEnable, CUpti_ActivityKind);
TAKES(cuptiActivityGetNextRecord, uint8_t*, size_t, CUpti_Activity**);
TAKES(cuptiActivityGetNumDroppedRecords, CUcontext, uint32_t, size_t*);
TAKES(cuptiActivityFlushAll, uint32_t);
TAKES(cuptiGetTimestamp, uint64_t*);
TAKES(cuptiGetResultString, CUptiResult, const char**);

int main() { nvtxRangeEnd(nvtxRangeStartA("from the header")); }
