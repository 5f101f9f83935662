//! Spans, metrics, the trace and the flight recorder.

mod endings;
mod flight;
mod gpu;
mod job;
mod spans;
mod timeline;
mod trace;
