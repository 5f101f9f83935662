//! The spans of a call's stages. Each lasts from the start of its first chunk to the end of its last.

use tracing::level_filters::LevelFilter;

use super::{Activity, Kind, Span, has_timeline};
use crate::pipeline::Node;

/// It is empty if nobody was watching when the call began.
#[derive(Debug, Default)]
pub(crate) struct Stages(Vec<Span>);

impl Stages {
    #[inline(always)]
    pub fn new(stages: usize) -> Self {
        let is_watched = has_timeline() || LevelFilter::current() == LevelFilter::TRACE;
        Self(if is_watched { (0..stages).map(|_| Span::default()).collect() } else { Vec::new() })
    }

    /// Called before each piece of work on a stage. `describe` gives its name and its peer.
    #[inline(always)]
    pub fn begin(
        &mut self,
        stage: usize,
        node: &Node,
        describe: impl FnOnce() -> (&'static str, Option<usize>),
    ) {
        if let Some(span) = self.0.get_mut(stage).filter(|span| !span.is_live()) {
            *span = Span::start(|| {
                let (name, peer) = describe();
                Activity::new(Kind::Stage, name).on(node).peer(peer)
            });
        }
    }

    #[inline(always)]
    pub fn end_if(&mut self, stage: usize, is_last_chunk: bool) {
        if let Some(span) = self.0.get_mut(stage).filter(|_| is_last_chunk) {
            span.end(None);
        }
    }
}
