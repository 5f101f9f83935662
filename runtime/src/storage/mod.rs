//! Files, and the tensors in them.
