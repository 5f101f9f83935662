//! Peers without a world.
