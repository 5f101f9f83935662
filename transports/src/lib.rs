//! Links that move frames between two ranks.
