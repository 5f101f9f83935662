#!/usr/bin/env bash
# Regenerates reduce.ptx from reduce.cu. It needs clang 19 and no CUDA toolkit.
#   --check      fail if reduce.ptx is not current, and change nothing
#   --assemble   assemble reduce.ptx for sm_90 with $PTXAS (default: ptxas), and fail if it spills
set -euo pipefail
cd "$(dirname "$0")"

# PTX 7.0 for sm_60 loads on every driver since CUDA 11.0 and every GPU since Pascal. Comments go,
# because they carry the compiler's version. Without contraction clang emits add.rn and mul.rn,
# which the driver's compiler may not fuse either.
generate() {
    echo "// Generated from reduce.cu by generate.sh. Do not edit."
    clang++-19 -x cuda --cuda-device-only --cuda-gpu-arch=sm_60 --cuda-feature=+ptx70 \
        --cuda-path=/nonexistent -nocudainc -nocudalib -std=c++17 -O3 -ffp-contract=off \
        -Wall -Wextra -Werror -S -o - reduce.cu |
        sed -E 's|//.*||; s/[[:space:]]+/ /g; s/^ | $//g; s/, /,/g; /^$/d'
}

case "${1-}" in
"")
    ptx=$(generate)
    echo "$ptx" >reduce.ptx
    ;;
--check)
    ptx=$(generate)
    if [[ $ptx != "$(<reduce.ptx)" ]]; then
        echo "reduce.ptx is out of date: run gpu/kernels/generate.sh" >&2
        exit 1
    fi
    ;;
--assemble)
    "${PTXAS:-ptxas}" --gpu-name sm_90 --verbose --warn-on-spills --warning-as-error -o /dev/null reduce.ptx
    ;;
*)
    echo "usage: generate.sh [--check | --assemble]" >&2
    exit 2
    ;;
esac
