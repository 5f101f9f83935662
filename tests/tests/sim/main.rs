//! The real pipeline on a simulated network, with everything drawn from a seed.
//!
//! `SIM_SEEDS=17..18` repeats one seed, and `SIM_SEEDS=0..100000` runs many more than usual.

mod collectives;
mod deadlines;
mod draw;
mod faults;
mod losses;
mod messages;
mod network;
mod world;
