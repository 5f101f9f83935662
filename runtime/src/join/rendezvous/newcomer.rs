//! An [intake](super::intake), as a newcomer sees it.

use std::io;

use fanfold_core::{Error, Result};
use tokio::time::{sleep, timeout};

use super::guest::{LONGEST_PAUSE, find_host};
use super::intake::{JOB, Welcome};
use super::{MAX_VERDICT_BYTES, callers};
use crate::join::address::Rendezvous;
use crate::join::contact::Contact;
use crate::join::frame::{read_frame, write_frame};
use crate::join::handshake::NEWCOMER;
use crate::join::secret::Key;
use crate::join::settings::Settings;
use crate::join::{Connection, Member, Membership, Roster, Station};

/// Waits at the rendezvous until a running job takes this process in.
pub(in crate::join) async fn enter(at: &Rendezvous, settings: &Settings, key: &Key) -> Result<Membership> {
    let settings = Settings { rank: NEWCOMER, job: JOB.into(), ..settings.clone() };
    let mut obstacle = String::from("no answer");
    let keep_trying = async {
        loop {
            let connection = find_host(at, &settings, key, &mut obstacle).await?;
            match visit(connection, settings.clone(), key).await {
                Ok(outcome) => return outcome,
                Err(cause) => obstacle = format!("rank 0 hung up: {cause}"),
            }
            sleep(LONGEST_PAUSE).await;
        }
    };
    let outcome = timeout(settings.timeout, keep_trying).await;
    outcome.unwrap_or_else(|_| {
        let problem = format!(
            "timed out after {:?} as a newcomer at {at} ({obstacle}): check that the job is running, and calls `grow`",
            settings.timeout
        );
        Err(Error::Join { problem })
    })
}

/// The outer error is a reason to try again.
async fn visit(mut connection: Connection, settings: Settings, key: &Key) -> io::Result<Result<Membership>> {
    let (mut listeners, member) = match Member::open(settings.allowed) {
        Ok(own) => own,
        Err(error) => return Ok(Err(error)),
    };
    let own_ip = connection.local_ip();
    let stream = connection.stream();
    write_frame(stream, &member).await?;
    let Welcome { members, rank, local_rank, crowded_anywhere, called } =
        read_frame(stream, MAX_VERDICT_BYTES).await?;
    if members.get(rank).is_none_or(|seated| seated.id != member.id) {
        return Err(io::Error::other("its welcome has no place for this process"));
    }
    let (local_rank, crowded_anywhere) = (Some(local_rank), Some(crowded_anywhere));
    let settings = Settings { rank, local_rank, crowded_anywhere, ..settings };
    let contact = Roster::new(members).and_then(|roster| {
        let proven = if roster.shares_network(0, rank) { called } else { own_ip };
        let open = || Contact::open_in(&mut listeners, &settings, callers(&roster, proven));
        roster.needs_tcp().then(open).transpose()
    });
    write_frame(stream, &contact).await?;
    if let Err(error) = contact {
        return Ok(Err(error));
    }
    let seats: Vec<(Member, u64)> = read_frame(stream, MAX_VERDICT_BYTES).await?;
    let rank = seats.iter().position(|(seated, _)| seated.id == member.id);
    let rank = rank.ok_or_else(|| io::Error::other("the ranks went on without this one"))?;
    let roster = Roster::new(seats.iter().map(|(member, _)| member.clone()).collect());
    let line = roster.map(|roster| Station::open(Settings { rank, ..settings }, key, &roster, listeners));
    Ok(line.and_then(|line| Membership::among(line, seats)))
}
