//! Spans, metrics, the trace and the flight recorder.
