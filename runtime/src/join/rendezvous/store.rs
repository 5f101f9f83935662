//! The stores in which ranks can leave each other a few bytes: a folder, or a Redis server.

use std::error::Error;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Client, Cmd, Connection, FromRedisValue, RedisError, RedisResult};

use crate::join::address::StoreAddress;

/// Several times the longest entry. Reading stops there.
const MAX_ENTRY_BYTES: usize = 4096;

/// A Redis server that takes longer than this over one tiny command is down.
const REDIS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long Redis keeps what a killed rank left. A live one writes its entry again.
const EXPIRY: Duration = Duration::from_secs(3600);

/// Every method may block.
pub(super) trait Store: Send {
    /// The entry, which is empty if there is none.
    fn get(&mut self, name: &str) -> io::Result<Vec<u8>>;

    /// Replaces the entry all at once.
    fn put(&mut self, name: &str, entry: &[u8]) -> io::Result<()>;

    fn remove(&mut self, name: &str) -> io::Result<()>;
}

pub(super) fn open(address: &StoreAddress) -> io::Result<Box<dyn Store>> {
    match address {
        StoreAddress::Folder(folder) => {
            fs::create_dir_all(folder)?;
            Ok(Box::new(Folder(folder.clone())))
        }
        StoreAddress::Redis { credentials, server, job } => {
            let url = format!("redis://{credentials}{server}");
            Ok(Box::new(Redis { url, job: job.clone(), connection: None }))
        }
    }
}

struct Folder(PathBuf);

impl Store for Folder {
    fn get(&mut self, name: &str) -> io::Result<Vec<u8>> {
        let mut entry = Vec::new();
        // Opening the folder makes an NFS client forget that the file was missing.
        match fs::read_dir(&self.0).and_then(|_| File::open(self.0.join(name))) {
            Ok(file) => file.take(MAX_ENTRY_BYTES as u64).read_to_end(&mut entry).map(|_| entry),
            Err(cause) => Err(cause),
        }
        .or_else(|cause| match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle => Ok(Vec::new()),
            _ => Err(cause),
        })
    }

    fn put(&mut self, name: &str, entry: &[u8]) -> io::Result<()> {
        let readable = Permissions::from_mode(0o644);
        let mut draft = tempfile::Builder::new().permissions(readable).tempfile_in(&self.0)?;
        draft.write_all(entry)?;
        Ok(draft.into_temp_path().persist(self.0.join(name))?)
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }
}

struct Redis {
    url: String,
    job: String,
    /// Kept only while its requests succeed, since a failure may leave half a reply in it.
    connection: Option<Connection>,
}

fn connect(url: &str) -> RedisResult<Connection> {
    let connection = Client::open(url)?.get_connection_with_timeout(REDIS_TIMEOUT)?;
    connection.set_read_timeout(Some(REDIS_TIMEOUT))?;
    connection.set_write_timeout(Some(REDIS_TIMEOUT))?;
    Ok(connection)
}

/// A read that has a timeout is not restarted after a signal, nor after the process has been stopped.
fn is_interruption(error: &RedisError) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<Arc<dyn Error + Send + Sync>>());
    let cause = cause.and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::Interrupted)
}

impl Redis {
    fn command(&self, verb: &str, name: &str) -> Cmd {
        redis::cmd(verb).arg(format!("{}:{name}", self.job)).clone()
    }

    /// An interrupted `command` is sent again, so it must be one that the server may run twice.
    fn run<T: FromRedisValue>(&mut self, command: &Cmd) -> io::Result<T> {
        // Counted from the first interruption, which may have been a long stop.
        let mut since = None;
        let mut has_time = || since.get_or_insert_with(Instant::now).elapsed() < REDIS_TIMEOUT;
        loop {
            match self.attempt(command) {
                Err(cause) if is_interruption(&cause) && has_time() => {}
                outcome => return outcome.map_err(io::Error::other),
            }
        }
    }

    fn attempt<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        let mut connection = self.connection.take().map_or_else(|| connect(&self.url), Ok)?;
        let reply = command.query(&mut connection)?;
        self.connection = Some(connection);
        Ok(reply)
    }
}

impl Store for Redis {
    fn get(&mut self, name: &str) -> io::Result<Vec<u8>> {
        self.run(self.command("GETRANGE", name).arg(0).arg(MAX_ENTRY_BYTES - 1))
    }

    fn put(&mut self, name: &str, entry: &[u8]) -> io::Result<()> {
        self.run(self.command("SET", name).arg(entry).arg("EX").arg(EXPIRY.as_secs()))
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.run(&self.command("DEL", name))
    }
}
