//! Programs to copy: see the `examples` folder.
