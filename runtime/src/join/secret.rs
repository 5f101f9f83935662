//! The job's secret: where it comes from, and the key made of it.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fanfold_core::{Error, Result};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

use super::encryption::Encryption;
use super::settings::{Environment, invalid};

const SECRET: &str = "FANFOLD_SECRET";
const SECRET_FILE: &str = "FANFOLD_SECRET_FILE";

/// Room for any key in PEM form. A longer file is the wrong file.
const MAX_SECRET_BYTES: usize = 4096;

pub(super) const PROOF_BYTES: usize = 32;

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| Error::system("get random bytes", "getrandom failed"))?;
    Ok(bytes)
}

/// A secret as it was given.
#[derive(Clone)]
pub(super) struct Secret(pub Vec<u8>);

/// Makes and checks proofs that one holds the secret.
#[derive(Clone)]
pub(super) struct Key {
    hmac: hmac::Key,
    /// Whether it is the key file made on first use, which differs from one home folder to the next.
    is_per_home: bool,
    /// What its holder asks for in every handshake.
    pub encryption: Encryption,
}

impl Key {
    fn new(bytes: &[u8]) -> Self {
        Self {
            hmac: hmac::Key::new(hmac::HMAC_SHA256, bytes),
            is_per_home: false,
            encryption: Encryption::default(),
        }
    }

    pub fn insisting_on(self, encryption: Encryption) -> Self {
        Self { encryption, ..self }
    }

    pub fn random() -> Result<Self> {
        Ok(Self::new(&random::<32>()?))
    }

    /// Finds the secret, off the control thread: a home folder may be on a slow network mount.
    pub async fn load(given: Option<Secret>, environment: Environment, timeout: Duration) -> Result<Self> {
        if let Some(Secret(bytes)) = given {
            return Self::parse("secret", &bytes);
        }
        if let Some(text) = environment.raw(SECRET) {
            return Self::parse(SECRET, text.as_bytes());
        }
        let reading = tokio::task::spawn_blocking(move || Self::from_file(&environment));
        let failed = |cause: &dyn std::fmt::Display| Error::system("read the key file", cause);
        tokio::time::timeout(timeout, reading).await.map_err(|e| failed(&e))?.map_err(|e| failed(&e))?
    }

    fn from_file(environment: &Environment) -> Result<Self> {
        if let Some(path) = environment.raw(SECRET_FILE) {
            let bytes = File::open(path)
                .and_then(read_secret)
                .map_err(|cause| invalid(SECRET_FILE, format!("cannot read {path:?}: {cause}")))?;
            return Self::parse(SECRET_FILE, &bytes);
        }
        let unusable = |problem: String| {
            invalid(SECRET, format!("not set, and {problem}: set it or {SECRET_FILE} alike on every rank"))
        };
        let folder = config_folder(environment)
            .ok_or_else(|| unusable("there is no HOME to keep a key file in".into()))?
            .join("fanfold");
        let path = folder.join("key");
        let bytes = open_or_make(&folder, &path)
            .and_then(read_private_secret)
            .map_err(|cause| unusable(format!("the key file {path:?} cannot be used ({cause})")))?;
        Ok(Self { is_per_home: true, ..Self::parse(&path.to_string_lossy(), &bytes)? })
    }

    /// Editors and shells add byte-order marks and line endings, which must not change the key.
    fn parse(name: &str, bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_SECRET_BYTES {
            return Err(invalid(name, format!("the secret is over the limit of {MAX_SECRET_BYTES} bytes")));
        }
        match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii() {
            [] => Err(invalid(name, "the secret is empty: give every rank the same long random one")),
            secret => Ok(Self::new(secret)),
        }
    }

    /// What to add to a message that says that secrets may differ.
    pub fn caveat(&self) -> &'static str {
        if self.is_per_home { " (a key file made on first use differs between home folders)" } else { "" }
    }

    /// A key that is good for calls to one member only, and so for one join.
    pub fn for_member(&self, id: u128) -> Self {
        Self::new(&self.prove(&[&b"links to member "[..], &id.to_le_bytes()].concat()))
            .insisting_on(self.encryption)
    }

    /// A key that is good for connections to endpoints, and for no job.
    pub fn for_services(&self) -> Self {
        Self::new(&self.prove(b"connections to services")).insisting_on(self.encryption)
    }

    pub fn prove(&self, statement: &[u8]) -> [u8; PROOF_BYTES] {
        let mut proof = [0; PROOF_BYTES];
        proof.copy_from_slice(hmac::sign(&self.hmac, statement).as_ref());
        proof
    }

    /// Takes the same time wherever the proof is wrong.
    pub fn verifies(&self, statement: &[u8], proof: &[u8]) -> bool {
        hmac::verify(&self.hmac, statement, proof).is_ok()
    }
}

fn config_folder(environment: &Environment) -> Option<PathBuf> {
    let absolute = |name| environment.raw(name).map(PathBuf::from).filter(|path| path.is_absolute());
    absolute("XDG_CONFIG_HOME").or_else(|| Some(absolute("HOME")?.join(".config")))
}

/// Ranks race to make the file. It appears whole or not at all, and all read the winner's.
fn open_or_make(folder: &Path, path: &Path) -> io::Result<File> {
    match File::open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
        opened => return opened,
    }
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let digits: String = random::<32>().map_err(io::Error::other)?.map(|byte| format!("{byte:02x}")).concat();
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{digits}")?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => File::open(path),
    }
}

fn read_private_secret(file: File) -> io::Result<Vec<u8>> {
    if file.metadata()?.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("other users have access to it, so it needs chmod 600"));
    }
    read_secret(file)
}

fn read_secret(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
