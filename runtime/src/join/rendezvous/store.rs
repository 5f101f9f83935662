//! The stores in which ranks can leave each other a few bytes: a folder, or a Redis server.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use redis::{Client, Cmd, Connection, FromRedisValue};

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
            let connection = connect(&format!("redis://{credentials}{server}")).map_err(io::Error::other)?;
            Ok(Box::new(Redis { connection, job: job.clone() }))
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
    connection: Connection,
    job: String,
}

fn connect(url: &str) -> redis::RedisResult<Connection> {
    let connection = Client::open(url)?.get_connection_with_timeout(REDIS_TIMEOUT)?;
    connection.set_read_timeout(Some(REDIS_TIMEOUT))?;
    connection.set_write_timeout(Some(REDIS_TIMEOUT))?;
    Ok(connection)
}

impl Redis {
    fn command(&self, verb: &str, name: &str) -> Cmd {
        redis::cmd(verb).arg(format!("{}:{name}", self.job)).clone()
    }

    fn run<T: FromRedisValue>(&mut self, command: &Cmd) -> io::Result<T> {
        command.query(&mut self.connection).map_err(io::Error::other)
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
