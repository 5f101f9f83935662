// A stand-in for libcufile, which moves bytes with `pread`, `pwrite` and the stand-in CUDA driver.
//
// STAND_IN_CUFILE chooses the machine that it plays: direct, compatibility, no-module, unsupported-file,
// failing, or no-driver, where the real library never returns. With NVIDIA_HEADER defined, every type and
// number comes from NVIDIA's header, so the tests then check Fanfold's bindings against that.

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#ifdef NVIDIA_HEADER
#include <cufile.h>
#else
enum CUfileOpError {
    CU_FILE_SUCCESS = 0,
    CU_FILE_DRIVER_NOT_INITIALIZED = 5001,
    CU_FILE_IO_NOT_SUPPORTED = 5008,
    CU_FILE_CUDA_DRIVER_ERROR = 5011,
};
enum CUFileBoolConfigParameter_t { CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE = 1 };
constexpr int CU_FILE_ALLOW_COMPAT_MODE = 1, CU_FILE_HANDLE_TYPE_OPAQUE_FD = 1;
using CUfileHandle_t = void*;
struct CUfileError_t {
    CUfileOpError err;
    int cu_err;
};
struct CUfileDescr_t {
    int type;
    union {
        int fd;
        void* handle;
    } handle;
    const void* fs_ops;
};
struct CUfileDrvProps_t {
    struct {
        char before[28];
        unsigned dcontrolflags;
    } nvfs;
};
#endif

namespace {

bool allows_compatibility = true;
std::atomic<size_t> moved_bytes, handles;

bool plays(const std::string& machine) { return machine == getenv("STAND_IN_CUFILE"); }

CUfileError_t status(CUfileOpError code) { return {code, {}}; }

void require(bool holds, const char* rule) {
    if (!holds) {
        fprintf(stderr, "stand-in cuFile: %s\n", rule);
        abort();
    }
}

template <typename... Arguments>
void cuda(const char* name, Arguments... arguments) {
    static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    require(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...) == 0, name);
}

// This fails unless the caller has made a context current.
void copy(const void* to, const void* from, size_t bytes) {
    void* stream;
    cuda("cuStreamCreate", &stream, 1u);
    cuda("cuMemcpyAsync", to, from, bytes, stream);
    cuda("cuStreamSynchronize", stream);
    cuda("cuStreamDestroy_v2", stream);
}

int descriptor(CUfileHandle_t handle) { return *static_cast<int*>(handle); }

}  // namespace

extern "C" {

size_t stand_in_moved_bytes() { return moved_bytes; }
size_t stand_in_handles() { return handles; }

CUfileError_t cuFileSetParameterBool(CUFileBoolConfigParameter_t parameter, bool value) {
    if (parameter == CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE) allows_compatibility = value;
    return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileDriverOpen() {
    require(!plays("no-driver"), "it was opened without a CUDA driver");
    close(open("cufile.log", O_CREAT | O_WRONLY, 0644));
    return status(plays("no-module") && !allows_compatibility ? CU_FILE_DRIVER_NOT_INITIALIZED : CU_FILE_SUCCESS);
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t* properties) {
    memset(properties, 0xff, sizeof *properties);
    properties->nvfs.dcontrolflags = (allows_compatibility || plays("compatibility")) << CU_FILE_ALLOW_COMPAT_MODE;
    return status(CU_FILE_SUCCESS);
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t* handle, CUfileDescr_t* file) {
    require(file->type == CU_FILE_HANDLE_TYPE_OPAQUE_FD && !file->fs_ops, "the file is described wrongly");
    int flags = fcntl(file->handle.fd, F_GETFL);
    require(flags != -1 && flags & O_DIRECT, "the file is not open with O_DIRECT");
    if (plays("unsupported-file")) return status(CU_FILE_IO_NOT_SUPPORTED);
    *handle = new int(open(("/proc/self/fd/" + std::to_string(file->handle.fd)).c_str(), flags & O_ACCMODE));
    handles++;
    return status(CU_FILE_SUCCESS);
}

void cuFileHandleDeregister(CUfileHandle_t handle) {
    close(descriptor(handle));
    delete static_cast<int*>(handle);
    handles--;
}

ssize_t cuFileRead(CUfileHandle_t handle, void* base, size_t size, off_t in_file, off_t in_memory) {
    if (plays("failing")) return -CU_FILE_CUDA_DRIVER_ERROR;
    std::vector<char> bytes(size);
    ssize_t len = pread(descriptor(handle), bytes.data(), size, in_file);
    if (len <= 0) return len;
    copy(static_cast<char*>(base) + in_memory, bytes.data(), len);
    moved_bytes += len;
    return len;
}

ssize_t cuFileWrite(CUfileHandle_t handle, const void* base, size_t size, off_t in_file, off_t in_memory) {
    require((size | in_file) % 4096 == 0, "a write of part of a block would rewrite its neighbours");
    if (plays("failing")) return errno = EIO, -1;
    std::vector<char> bytes(size);
    copy(bytes.data(), static_cast<const char*>(base) + in_memory, size);
    moved_bytes += size;
    return pwrite(descriptor(handle), bytes.data(), size, in_file);
}

}  // extern "C"
