//! The actor that owns a GPU.
