//! What calls mean, through the public API and over real transports.

mod abandoned;
mod all_reduce;
mod collectives;
mod executors;
mod failures;
mod joining;
mod lanes;
mod loans;
mod messages;
mod processes;
mod resources;
mod split;
mod wakes;
