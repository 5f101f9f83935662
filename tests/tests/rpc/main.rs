//! Peers and remote calls, through the public API and between real processes.

mod abandoned;
mod buffers;
mod calls;
mod devices;
mod peers;
mod pressure;
mod ranks;
mod service;
mod stage;
