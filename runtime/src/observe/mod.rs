//! The flight recorder's reports, and the trace of a job.
//!
//! Ranks that record a trace keep a second communicator, which outlives the application's. On it each
//! sends its events to the **writer**: the lowest rank that is still there.

mod clock;
mod file;
mod page;
mod relay;
mod session;
mod writer;

use fanfold_actors::observe;
pub use fanfold_actors::observe::{
    Awaited, CallOutcome, CallRecord, Operation, RankReport, Report, TraceContext,
};

pub(crate) use self::session::{leave, start};
use crate::wiring::on_control_thread;
use crate::{Communicator, Steps};

impl Communicator {
    /// Asks every rank who it is waiting for, in which call, and what its last calls were.
    ///
    /// It is not a collective: ranks answer even if they are stuck, or poll nothing. Those that have not
    /// within two seconds, or this handle's timeout if that is shorter, are [listed](Report::unanswered).
    /// It opens a link to every rank.
    ///
    /// ```
    /// # use fanfold::Communicator;
    /// let comms = Communicator::local(2).wait()?;
    /// comms[0].send(&[1u8], 1).wait()?;
    /// let report = comms[1].report().wait()?;
    /// assert!(report.to_string().contains("finished send(1 x u8, to 1)"));
    /// # Ok::<(), fanfold::Error>(())
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping it has no effect on any call.
    pub fn report(&self) -> Steps<'static, Report> {
        let survey = observe::survey(self.lane.node(), self.timeout);
        Steps::new(on_control_thread(async { Ok(survey.await) }))
    }

    /// The report that this rank made when one of its calls last timed out, or `None` if none has.
    ///
    /// In a world above 16 it has only the ranks that the waiting leads to, and at most 16 of them.
    /// Timeouts within a second share a report.
    ///
    /// # Cancel safety
    ///
    /// Dropping it has no effect.
    pub fn timeout_report(&self) -> Steps<'static, Option<Report>> {
        let report = futures::future::OptionFuture::from(observe::timeout_report(self.node()));
        Steps::new(async { Ok(report.await) })
    }
}
