//! No log line, error or `Debug` output shows the secret. This is a program of its own, because it sets
//! the process's subscriber.

use std::time::Duration;

use fanfold::{Communicator, Encryption};
use futures::future::join_all;
use tracing::{Level, info};
use tracing_subscriber::fmt::format::FmtSpan;

const SECRET: &str = "correct horse battery staple";

#[tokio::test]
async fn an_encrypted_job_and_its_failures_never_show_the_secret() {
    let (folder, log) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let everything = tracing_subscriber::fmt().with_max_level(Level::TRACE).with_span_events(FmtSpan::FULL);
    everything.with_ansi(false).with_writer(log.reopen().unwrap()).init();
    let rank = |rank| {
        let builder = Communicator::builder().rank(rank).world_size(2).secret(SECRET).transports("tcp");
        let builder = builder.rendezvous(format!("file://{}", folder.path().display()));
        builder.encryption([Encryption::Always, Encryption::Off][rank]).timeout(Duration::from_secs(20))
    };
    let work = async |own| {
        let (comm, mut values) = (rank(own).connect().await.unwrap(), vec![own as u64 + 1; 300_000]);
        comm.all_reduce(&mut values).await.unwrap();
        assert!(values.iter().all(|&value| value == 3));
        info!(?comm);
        comm.close().await.unwrap();
    };
    join_all([work(0), work(1)]).await;
    for failing in [
        rank(1).timeout(Duration::from_millis(50)),
        rank(1).secret(SECRET.repeat(200)),
        rank(1).rendezvous(format!("redis://:{SECRET}@127.0.0.1:port/job")),
    ] {
        info!(?failing);
        let error = failing.connect().await.unwrap_err();
        info!("{error} {error:?}");
    }

    let log = std::fs::read_to_string(log).unwrap();
    assert_eq!(log.matches("path=tcp, encrypted").count(), 2, "{log}");
    assert!(log.contains("the other rank's FANFOLD_ENCRYPTION asks for it"), "{log}");
    let bytes = &SECRET.as_bytes()[..7];
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    for form in [&SECRET[..7], &hex, format!("{bytes:?}").trim_matches(['[', ']'])] {
        assert!(!log.contains(form), "{log}");
    }
}
