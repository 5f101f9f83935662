// The numbers of CUPTI and NVTX that the stand-in uses. `tests/trace/headers.cpp` checks them against
// NVIDIA's headers, and the tests check Fanfold against the stand-in.

#include <cstddef>
#include <cstdint>

namespace cupti_abi {

enum Kind : uint32_t { MEMCPY = 1, MEMSET = 2, KERNEL = 3, CONCURRENT_KERNEL = 10, MEMCPY2 = 22 };
enum Result : uint32_t { SUCCESS = 0, INVALID_PARAMETER = 1, MAX_LIMIT_REACHED = 12, MULTIPLE_SUBSCRIBERS = 39 };
constexpr uint32_t DRIVER_API = 1, API_ENTER = 0, API_EXIT = 1, FLUSH_FORCED = 1;
constexpr uint32_t COPY_ID = 277, LAUNCH_ID = 307, QUERY_ID = 120;
constexpr uint8_t TO_GPU = 1, FROM_GPU = 2, BETWEEN_GPUS = 10;

// Offsets in a record. A fill has those of a copy.
struct Fields {
    size_t start, end, device, stream, correlation;
};
constexpr Fields OF_KERNEL{16, 24, 40, 48, 92}, OF_MEMCPY{16, 24, 32, 40, 44}, OF_MEMCPY2{16, 24, 32, 40, 60};
constexpr size_t KERNEL_NAME = 104, COPY_DIRECTION = 4, COPY_BYTES = 8;
constexpr size_t CALLBACK_CORRELATION = 64, CALLBACK_BYTES = 72;
// Real records differ in size, and only CUPTI steps from one to the next.
constexpr size_t RECORD_BYTES = 216;

constexpr uint32_t CALLBACKS_TABLE = 1, VERSION_TABLE = 3, CORE_MODULE = 1, CORE2_MODULE = 5, LAST_MODULE = 6;
constexpr uint32_t RANGE_START_A = 5, RANGE_END = 7, CORE_FUNCTIONS = 16;

}  // namespace cupti_abi
