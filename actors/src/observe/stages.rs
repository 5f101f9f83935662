//! The spans of a call's stages. Each lasts from the start of its first chunk to the end of its last.
//!
//! They are not [`Span`](super::Span)s, whose atomics would each wait for the stores of the chunk before.
//! A call's stages go on the tape together, when it ends.

use std::sync::Arc;

use tracing::level_filters::LevelFilter;

use super::has_timeline;
use super::tape::{Event, Kind, Tape, now};
use crate::pipeline::Node;

/// It is empty if nobody was watching when the call began.
#[derive(Debug, Default)]
pub(crate) struct Stages {
    /// Those that have begun.
    stages: Vec<Option<Stage>>,
    tape: Option<Arc<Tape>>,
}

#[derive(Debug)]
struct Stage {
    name: &'static str,
    peer: Option<u32>,
    start: u64,
    end: Option<u64>,
    span: tracing::Span,
}

impl Stages {
    #[inline(always)]
    pub fn new(stages: usize) -> Self {
        let is_watched = has_timeline() || LevelFilter::current() == LevelFilter::TRACE;
        Self { stages: if is_watched { (0..stages).map(|_| None).collect() } else { Vec::new() }, tape: None }
    }

    /// Called before each piece of work on a stage. `describe` gives its name and its peer.
    #[inline(always)]
    pub fn begin(
        &mut self,
        stage: usize,
        node: &Node,
        describe: impl FnOnce() -> (&'static str, Option<usize>),
    ) {
        if let Some(None) = self.stages.get(stage) {
            self.start(stage, node, describe());
        }
    }

    #[cold]
    fn start(&mut self, stage: usize, node: &Node, (name, peer): (&'static str, Option<usize>)) {
        match node.recorder.tape.get() {
            Some(None) => return self.stages.clear(),
            Some(tape) if self.tape.is_none() => self.tape = tape.clone(),
            _ => {}
        }
        let span = tracing::trace_span!(target: "fanfold", "stage", op = name, peer);
        self.stages[stage] =
            Some(Stage { name, peer: peer.map(|peer| peer as u32), start: now(), end: None, span });
    }

    #[inline(always)]
    pub fn end_if(&mut self, stage: usize, is_last_chunk: bool) {
        if let Some(Some(stage)) = self.stages.get_mut(stage).filter(|_| is_last_chunk) {
            (stage.end, stage.span) = (Some(now()), tracing::Span::none());
        }
    }

    #[cold]
    fn record(&self, tape: &Tape) {
        tape.extend(self.stages.iter().flatten().map(|&Stage { name, peer, start, end, .. }| Event {
            start,
            end: end.unwrap_or_else(now),
            peer,
            ..Event::new(Kind::Stage, name)
        }));
    }
}

impl Drop for Stages {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(tape) = &self.tape {
            self.record(tape);
        }
    }
}
