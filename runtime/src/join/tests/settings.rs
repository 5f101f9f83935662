use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::join::Encryption;
use crate::join::address::{Host, Rendezvous};
use crate::join::settings::encryption;
use crate::join::settings::{Allowed, Settings};

/// Resolves variables written as "NAME=value;NAME=value", where `@` stands for a good rendezvous.
fn resolve(builder: Builder, variables: &str) -> Result<Settings> {
    let variables = variables.replace('@', "FANFOLD_RENDEZVOUS=tcp://127.0.0.1:1");
    let pairs: Vec<_> = variables.split(';').filter_map(|pair| pair.split_once('=')).collect();
    Settings::resolve(&builder, &Environment::of(&pairs))
}

#[test]
fn the_innermost_source_gives_the_place() {
    let srun = "SLURM_PROCID=1;SLURM_STEP_NUM_TASKS=2;SLURM_LOCALID=0;@";
    let mpi = "OMPI_COMM_WORLD_RANK=3;OMPI_COMM_WORLD_SIZE=4;OMPI_COMM_WORLD_LOCAL_RANK=1";
    for (variables, place) in [
        ("", (0, 1, None)),
        ("FANFOLD_WORLD_SIZE=1", (0, 1, None)),
        ("SLURM_PROCID=0;SLURM_NTASKS=8", (0, 1, None)),
        ("FANFOLD_RANK= 1\r\n;FANFOLD_WORLD_SIZE=65536 ;@", (1, 65536, None)),
        (srun, (1, 2, Some(0))),
        (&format!("{srun};{mpi}"), (3, 4, Some(1))),
        (&format!("{srun};PMI_RANK=2;PMI_SIZE=3;MPI_LOCALRANKID=2"), (2, 3, Some(2))),
        (&format!("{srun};{mpi};RANK=7;WORLD_SIZE=8;LOCAL_RANK=3"), (7, 8, Some(3))),
        (&format!("{srun};FANFOLD_RANK=4;FANFOLD_WORLD_SIZE=5"), (4, 5, None)),
        ("LWS_WORKER_INDEX=1;LWS_GROUP_SIZE=2;@", (1, 2, None)),
        ("JOB_COMPLETION_INDEX=2;FANFOLD_WORLD_SIZE=3;@", (2, 3, None)),
    ] {
        let settings = resolve(Builder::default(), variables).unwrap();
        assert_eq!((settings.rank, settings.world, settings.local_rank), place, "{variables}");
    }
    let settings = resolve(Builder::default().rank(2), "FANFOLD_RANK=x;FANFOLD_WORLD_SIZE=3;@").unwrap();
    assert_eq!((settings.rank, settings.world), (2, 3));
}

#[test]
fn a_bad_setting_is_named() {
    for (variables, words) in [
        ("FANFOLD_RANK=0", "FANFOLD_WORLD_SIZE: not set, but FANFOLD_RANK is 0"),
        ("JOB_COMPLETION_INDEX=0", "FANFOLD_WORLD_SIZE: not set, but JOB_COMPLETION_INDEX is 0"),
        ("FANFOLD_WORLD_SIZE=2", "FANFOLD_RANK: not set"),
        ("@", "FANFOLD_RANK: not set, but a rendezvous is"),
        ("PMI_RANK=0;PMI_SIZE=2", "FANFOLD_RENDEZVOUS: not set"),
        ("FANFOLD_RANK=;FANFOLD_WORLD_SIZE=", "FANFOLD_RANK: \"\" is not a whole number"),
        ("FANFOLD_RANK=-1;FANFOLD_WORLD_SIZE=2", "FANFOLD_RANK: \"-1\" is not a whole number"),
        ("FANFOLD_RANK=2;FANFOLD_WORLD_SIZE=2", "rank 2 is outside a world of 2"),
        ("FANFOLD_RANK=0;FANFOLD_WORLD_SIZE=65537", "FANFOLD_WORLD_SIZE: a world has from 1 to 65536"),
        ("RANK=0;WORLD_SIZE=4;LOCAL_WORLD_SIZE=2;MASTER_PORT=1", "FANFOLD_RENDEZVOUS: not set"),
        ("RANK=0;WORLD_SIZE=2;LOCAL_WORLD_SIZE=2", "FANFOLD_RENDEZVOUS: not set"),
        ("SLURM_PROCID=0;SLURM_STEP_NUM_TASKS=2;SLURM_STEP_NUM_NODES=2;SLURM_JOB_ID=1", "FANFOLD_RENDEZVOUS"),
        ("FANFOLD_LISTEN_PORT=0", "FANFOLD_LISTEN_PORT: \"0\" has no port from 1"),
        ("FANFOLD_LISTEN_PORT=9-8", "FANFOLD_LISTEN_PORT: \"9-8\" ends before it starts"),
        ("FANFOLD_ADVERTISE=::", "FANFOLD_ADVERTISE: \"::\" has a wildcard"),
        ("FANFOLD_TRANSPORTS=shm,udp", "FANFOLD_TRANSPORTS: \"udp\" is not a transport"),
        ("FANFOLD_TRANSPORTS= , ", "FANFOLD_TRANSPORTS: the list is empty"),
        ("FANFOLD_RENDEZVOUS=head", "FANFOLD_RENDEZVOUS: \"head\" does not start with tcp://"),
    ] {
        assert_says(&resolve(Builder::default(), variables).unwrap_err(), words);
    }
    assert_says(&resolve(Builder::default().timeout(Duration::ZERO), "").unwrap_err(), "timeout");
}

#[test]
fn transports_may_be_typed_loosely() {
    let allowed = |list| resolve(Builder::default().transports(list), "").unwrap().allowed;
    assert_eq!(allowed(" SHM , Tcp,\r\n"), Allowed { shm: true, rdma: false, tcp: true });
    assert_eq!(allowed("rdma tcp"), Allowed { shm: false, rdma: true, tcp: true });
}

#[test]
fn ports_and_advertised_addresses_may_be_typed_loosely() {
    let settings =
        resolve(Builder::default(), "FANFOLD_LISTEN_PORT= 7411 - 7418\r;FANFOLD_ADVERTISE=fd00::7 ").unwrap();
    assert_eq!(settings.ports, Some(7411..=7418));
    assert_eq!(settings.advertise, Some((Host::Ip("fd00::7".parse().unwrap()), None)));
    let settings = resolve(Builder::default().port(1).advertise("Gate:2"), "FANFOLD_LISTEN_PORT=x").unwrap();
    assert_eq!(
        (settings.ports, settings.advertise),
        (Some(1..=1), Some((Host::Name("gate".into()), Some(2))))
    );
}

#[test]
fn a_service_on_all_interfaces_announces_the_advertised_address() {
    let announced = |builder: Builder, bound: &str| {
        let environment = Environment::of(&[("FANFOLD_ADVERTISE", "gate")]);
        builder.addresses(bound.parse().unwrap(), &environment).unwrap()[0].to_string()
    };
    assert_eq!(announced(Builder::default(), "0.0.0.0:7500"), "gate:7500");
    assert_eq!(announced(Builder::default(), "127.0.0.1:7500"), "127.0.0.1:7500");
    assert_eq!(announced(Builder::default().advertise("fd00::7"), "127.0.0.1:7500"), "[fd00::7]:7500");

    let (of_a_rank, bound) = (Environment::of(&[("FANFOLD_ADVERTISE", "gate:7411")]), "0.0.0.0:7500");
    let addresses = Builder::default().addresses(bound.parse().unwrap(), &of_a_rank).unwrap();
    assert!(!addresses.is_empty() && addresses.iter().all(|address| address.port == 7500));
}

#[test]
fn addresses_are_cleaned_or_refused() {
    for (typed, clean) in [
        (" TCP://Head-0.job:7411/\r\n", "tcp://head-0.job:7411"),
        ("tcp://[0:0::1]:65535", "tcp://[::1]:65535"),
        ("tcp://[::ffff:127.0.0.1]:1", "tcp://127.0.0.1:1"),
        ("File:///Shared/a b@c\n", "file:///Shared/a b@c"),
        ("REDIS://me:hunter2@Cache/Job/", "redis://cache:6379/Job"),
        ("redis://[::1]:7000", "redis://[::1]:7000/"),
    ] {
        assert_eq!(typed.parse::<Rendezvous>().unwrap().to_string(), clean);
    }
    for (typed, words) in [
        ("", "does not start"),
        ("head:7411", "does not start"),
        ("udp://head:7411", "udp:// is not supported"),
        ("\"tcp://head:7411\"", "in quotation marks"),
        ("tcp://head", "no port"),
        ("tcp://[::1]", "no port"),
        ("tcp://head:0", "no port from 1"),
        ("tcp://head:65536", "no port from 1"),
        ("tcp://head:1/job", "no port from 1"),
        ("tcp://:7411", "no host"),
        ("tcp://::1:7411", "malformed host"),
        ("tcp://he ad:7411", "malformed host"),
        ("tcp://127.0.0.256:7411", "malformed IPv4"),
        ("tcp://[::g]:7411", "malformed IPv6"),
        ("tcp://0.0.0.0:7411", "wildcard"),
        ("file://folder", "not an absolute path"),
        ("redis://:hunter2@cache:0/job", "no port from 1"),
        ("rediss://:hunter2@cache/job", "rediss:// is not supported"),
        (":hunter2@cache/job", "does not start"),
    ] {
        let problem = typed.parse::<Rendezvous>().unwrap_err();
        assert!(problem.contains(words) && !problem.contains("hunter2"), "{typed}: {problem}");
    }
}

/// A value that is equal for equal keys.
async fn fingerprint(variables: &[(&str, &str)]) -> Result<[u8; 32]> {
    Ok(Key::load(None, Environment::of(variables), PATIENCE).await?.prove(b""))
}

#[tokio::test]
async fn a_key_file_is_the_same_key_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let from_file = async |text: &str| {
        std::fs::write(&file, text).unwrap();
        fingerprint(&[("FANFOLD_SECRET_FILE", file.path().to_str().unwrap())]).await
    };
    let clean = fingerprint(&[("FANFOLD_SECRET", "open sesame")]).await.unwrap();
    for text in ["open sesame", "open sesame\n", "open sesame\r\n", "\u{feff}open sesame \r\n"] {
        assert_eq!(from_file(text).await, Ok(clean));
    }
    assert_ne!(from_file("Open sesame").await.unwrap(), clean);
    assert_says(&from_file("\r\n").await.unwrap_err(), "FANFOLD_SECRET_FILE: the secret is empty");
    assert_says(&from_file(&"k".repeat(4097)).await.unwrap_err(), "over the limit of 4096 bytes");
    assert_says(&fingerprint(&[("FANFOLD_SECRET_FILE", "")]).await.unwrap_err(), "cannot read");
    assert_says(&fingerprint(&[]).await.unwrap_err(), "no HOME");
}

#[tokio::test]
async fn racing_ranks_make_one_private_key_file() {
    let home = tempfile::tempdir().unwrap();
    let variables = [("HOME", home.path().to_str().unwrap())];
    let keys = join_all((0..16).map(|_| fingerprint(&variables))).await;
    assert!(keys.iter().all(|key| key.is_ok() && *key == keys[0]));

    let folder = home.path().join(".config/fanfold");
    assert_eq!(folder.read_dir().unwrap().count(), 1);
    assert_eq!(folder.join("key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    std::fs::set_permissions(folder.join("key"), PermissionsExt::from_mode(0o644)).unwrap();
    assert_says(&fingerprint(&variables).await.unwrap_err(), "chmod 600");
}

#[test]
fn encryption_is_read_as_people_type_it() {
    let read =
        |builder: Builder, text| encryption(&builder, &Environment::of(&[("FANFOLD_ENCRYPTION", text)]));
    assert_eq!(encryption(&Builder::default(), &Environment::of(&[])), Ok(Encryption::Auto));
    assert_eq!(read(Builder::default(), " Off\r\n"), Ok(Encryption::Off));
    assert_eq!(read(Builder::default(), "ALWAYS"), Ok(Encryption::Always));
    assert_eq!(read(Builder::default().encryption(Encryption::Auto), "off"), Ok(Encryption::Auto));
    for text in ["", "on", "0"] {
        assert_says(&read(Builder::default(), text).unwrap_err(), "write off, auto or always");
    }
}

#[test]
fn debug_hides_the_secret() {
    let shown = |secret| {
        format!("{:?}", Builder::default().secret(secret).rendezvous(format!("redis://:{secret}@cache")))
    };
    assert_eq!(shown("one"), shown("another"));
}
