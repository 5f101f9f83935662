//! What the agreement on a communicator's successor needs from the join.
//!
//! The end of a link does not prove a death: it may have been reset on the way, or the rank may have moved
//! on to a successor while this one was stopped. So the rank's station is asked, which outlives its
//! communicators and remembers how each one ended.

use std::io;
use std::time::Duration;

use fanfold_core::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::contact::{Callers, Contact};
use super::frame::{read_frame, say};
use super::rendezvous::{Arrivals, Intake, MAX_VERDICT_BYTES};
use super::station::{FIRST_LINE, INQUIRY, Line};
use super::switchboard::call_member;
use super::{Member, Origin};
use crate::membership::{Fate, Survivors};
use crate::note;

/// A stopped rank takes a call and never answers. A host that is silent is given up on sooner.
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(10);

/// What a rank brings to the successor.
#[derive(Serialize, Deserialize)]
struct Offer {
    line: u64,
    /// Set if it has changed since the roster was made.
    contact: Option<Contact>,
    newcomers: Vec<Member>,
}

impl Origin {
    /// What `rank`, which is this one, tells the other voters.
    pub fn offer(&self, rank: usize, line: &Line, intake: &Intake) -> Result<Vec<u8>> {
        let contact =
            line.station.contact().filter(|own| self.roster.member(rank).contact.as_ref() != Some(own));
        note::encode(&Offer { line: line.number(), contact, newcomers: intake.members() })
    }

    /// The successor's members in rank order, each with its line.
    pub fn seats(&self, survivors: &Survivors) -> Result<Vec<(Member, u64)>> {
        let (mut seats, mut last) = (Vec::new(), Vec::new());
        for &(rank, ref offer) in survivors {
            let Offer { line, contact, newcomers } = note::decode(rank, offer)?;
            let member = self.roster.member(rank).clone();
            seats.push((Member { contact: contact.or(member.contact), ..member }, line));
            last.extend(newcomers.into_iter().map(|member| (member, FIRST_LINE)));
        }
        Ok([seats, last].concat())
    }

    /// Keeps the decision for the ranks that will inquire.
    pub fn record(&self, line: &Line, rank: usize, survivors: &Survivors) {
        line.station.record(self.lines[rank], survivors.clone());
    }

    /// Asks `peer`'s station what became of its part in this communicator.
    pub async fn inquire(&self, line: &Line, rank: usize, peer: usize) -> Fate {
        let ask = async || -> io::Result<Fate> {
            let mut connection = match call_member(&line.station, &self.roster, rank, peer).await {
                Ok(connection) => connection,
                Err(refusals) => return Ok(if refusals.show_absence() { Fate::Dead } else { Fate::Unknown }),
            };
            say(connection.stream(), &(self.lines[peer] | INQUIRY).to_le_bytes()).await?;
            read_frame(connection.stream(), MAX_VERDICT_BYTES).await
        };
        // A rank that exits while it answers refuses the second call.
        let ask_twice = async { if let Ok(fate) = ask().await { Ok(fate) } else { ask().await } };
        timeout(INQUIRY_TIMEOUT, ask_twice).await.ok().and_then(io::Result::ok).unwrap_or(Fate::Unknown)
    }

    /// Makes sure that the newcomers can call `rank`, which is this one.
    pub fn listen_for(&self, rank: usize, arrivals: Arrivals) -> Result<()> {
        let callers = match arrivals {
            Arrivals::SharingMemory => return Ok(()),
            Arrivals::OnLoopback => Callers::Local,
            Arrivals::Remote { called } => {
                Callers::Remote { proven: called.filter(|_| self.roster.shares_network(0, rank)) }
            }
        };
        self.station.upgrade().ok_or(Error::Closed)?.listen(callers, self.roster.world())
    }
}
