//! GPU devices and their kernels.
