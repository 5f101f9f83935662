//! Reduction of several ranks' values into one.
