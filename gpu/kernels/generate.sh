#!/usr/bin/env bash
# Compiles kernels.cu, with no toolkit. With no argument it regenerates kernels.ptx, which needs clang 19.
#   --check      fail if kernels.ptx is not current, and change nothing
#   --assemble   assemble kernels.ptx for sm_90 with $PTXAS (default: ptxas), and fail if a function
#                spills more than the few registers that it saves around calls
#   --amd FILE   write code objects for $GPU_TARGETS (default: gfx90a and gfx942) to FILE. It needs
#                ROCm's clang, or clang 19 or later with its tools and lld. The build script runs this.
set -euo pipefail
here=$(dirname "$0")

# Without contraction no compiler may fuse a multiplication and an addition.
flags=(--cuda-device-only -std=c++17 -O3 -ffp-contract=off -fno-strict-aliasing -Wall -Wextra)

# PTX 7.0 for sm_60 loads on every driver since CUDA 11.0 and every GPU since Pascal. Comments go,
# because they carry the compiler's version.
generate() {
    echo "// Generated from kernels.cu by generate.sh. Do not edit."
    clang++-19 -x cuda --cuda-gpu-arch=sm_60 --cuda-feature=+ptx70 --cuda-path=/nonexistent \
        -nocudainc -nocudalib "${flags[@]}" -Werror -S -o - "$here/kernels.cu" |
        sed -E 's|//.*||; s/[[:space:]]+/ /g; s/^ | $//g; s/, /,/g; /^$/d'
}

amd_compiler() {
    local candidate
    for candidate in "${HIP_CLANG_PATH:-${ROCM_PATH:-/opt/rocm}/llvm/bin}/clang++" clang++-19 clang++; do
        command -v "$candidate" && return
    done
    echo "no clang++ was found for the AMD kernels: install ROCm, or clang 19 with its tools and lld, or set HIP_CLANG_PATH" >&2
    return 1
}

case "${1-}" in
"")
    ptx=$(generate)
    echo "$ptx" >"$here/kernels.ptx"
    ;;
--check)
    ptx=$(generate)
    if [[ $ptx != "$(<"$here/kernels.ptx")" ]]; then
        echo "kernels.ptx is out of date: run gpu/kernels/generate.sh" >&2
        exit 1
    fi
    ;;
--assemble)
    "${PTXAS:-ptxas}" --gpu-name sm_90 --verbose -o /dev/null "$here/kernels.ptx" 2>&1 | awk '
        /error|fatal/ { print }
        /Function properties/ { name = $NF; functions++ }
        /spill stores/ && $5 > 48 { print name " spills " $5 " bytes"; failed = 1 }
        END { exit failed || !functions }' >&2
    ;;
--amd)
    compiler=$(amd_compiler)
    list=${GPU_TARGETS:-gfx90a gfx942}
    read -ra targets <<<"$(tr 'A-Z,;\r\n' 'a-z    ' <<<"$list")"
    # Version 4 loads on ROCm 5 and later. Without the table, every kernel would reserve the block memory
    # of the largest, and few blocks would fit a compute unit.
    "$compiler" -x hip "${targets[@]/#/--offload-arch=}" -mcode-object-version=4 -nogpuinc -nogpulib \
        -fno-gpu-flush-denormals-to-zero -mllvm -amdgpu-lower-module-lds-strategy=table \
        "${flags[@]}" -o "${2:?--amd needs a file}" "$here/kernels.cu"
    ;;
*)
    echo "usage: generate.sh [--check | --assemble | --amd FILE]" >&2
    exit 2
    ;;
esac
