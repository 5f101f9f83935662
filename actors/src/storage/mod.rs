//! The actor that reads and writes files.
