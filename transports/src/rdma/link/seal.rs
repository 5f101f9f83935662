//! Encrypting one direction's frames, with a secret that has come through the link's TLS session.
//!
//! A frame's position is its nonce, so one that is replayed or moved does not open. Plaintext is only
//! ever in the cipher's own buffer: a card may send a ring's bytes again, and someone on the path may
//! write to a ring after a frame has been checked.

use std::io;
use std::mem::offset_of;

use fanfold_core::{View, ViewMut};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk};

use super::ring::{LINE_BYTES, MAX_PAYLOAD, PREFIX_BYTES, Prefix};

pub type Secret = [u8; 32];

/// Each key seals 64 GiB, a sixth of what RFC 8446 allows for AES-GCM.
const KEY_BYTES_LOG: u32 = 36;
const TAG: usize = offset_of!(Prefix, tag);
const SEALED: usize = offset_of!(Prefix, header);

pub struct Cipher {
    secret: Prk,
    /// The last key that was used, and its number.
    key: (u64, LessSafeKey),
    /// The frame starts at `origin`, which is aligned.
    buffer: Box<[u8]>,
    origin: usize,
}

fn altered<Cause>(_: Cause) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its encrypted data was altered on the way")
}

fn derive(secret: &Prk, number: u64) -> io::Result<(u64, LessSafeKey)> {
    let info = [&number.to_le_bytes()[..]];
    Ok((number, LessSafeKey::new(UnboundKey::from(secret.expand(&info, &AES_128_GCM).map_err(altered)?))))
}

impl Cipher {
    pub fn new(secret: &Secret) -> io::Result<Self> {
        let secret = Prk::new_less_safe(HKDF_SHA256, secret);
        let buffer = vec![0; LINE_BYTES + PREFIX_BYTES + MAX_PAYLOAD].into_boxed_slice();
        let origin = buffer.as_ptr().align_offset(LINE_BYTES);
        Ok(Self { key: derive(&secret, 0)?, secret, buffer, origin })
    }

    /// The first `len` bytes of the frame that was last sealed or opened.
    pub fn frame(&self, len: usize) -> View<'_> {
        self.buffer[self.origin..][..len].into()
    }

    /// Fills the buffer, and returns the key and nonce for `position` with the frame.
    fn load(&mut self, position: u64, parts: [View<'_>; 2]) -> io::Result<(&LessSafeKey, Nonce, &mut [u8])> {
        let frame = &mut self.buffer[self.origin..][..parts[0].len() + parts[1].len()];
        let target = ViewMut::from(&mut *frame);
        target.write(parts[0]);
        target.skip(parts[0].len()).write(parts[1]);
        let number = position >> KEY_BYTES_LOG;
        if self.key.0 != number {
            self.key = derive(&self.secret, number)?;
        }
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&position.to_le_bytes());
        Ok((&self.key.1, Nonce::assume_unique_for_key(nonce), frame))
    }

    /// No position may be sealed twice.
    pub fn seal(&mut self, position: u64, prefix: &Prefix, payload: View<'_>) -> io::Result<View<'_>> {
        let (key, nonce, frame) = self.load(position, [bytemuck::bytes_of(prefix).into(), payload])?;
        let (clear, sealed) = frame.split_at_mut(SEALED);
        let tag = key.seal_in_place_separate_tag(nonce, Aad::from(&clear[..TAG]), sealed).map_err(altered)?;
        clear[TAG..].copy_from_slice(tag.as_ref());
        Ok((&*frame).into())
    }

    pub fn open(&mut self, position: u64, frame: View<'_>) -> io::Result<Prefix> {
        let (key, nonce, frame) = self.load(position, [frame, View::EMPTY])?;
        let (clear, sealed) = frame.split_at_mut(SEALED);
        let tag = clear[TAG..].try_into().map_err(altered)?;
        key.open_in_place_separate_tag(nonce, Aad::from(&clear[..TAG]), tag, sealed, 0..).map_err(altered)?;
        Ok(bytemuck::pod_read_unaligned(&frame[..PREFIX_BYTES]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAYLOAD: &[u8] = b"the weights of the last layer";

    fn sealed(position: u64) -> Vec<u8> {
        let (prefix, mut wire) =
            (Prefix { len: 29, header: [1, 2, 3, 4, 5], ..Prefix::default() }, Vec::new());
        Cipher::new(&[7; 32]).unwrap().seal(position, &prefix, PAYLOAD.into()).unwrap().append_to(&mut wire);
        wire
    }

    #[test]
    fn a_frame_is_hidden_and_opens_on_either_side_of_a_change_of_key() {
        let mut cipher = Cipher::new(&[7; 32]).unwrap();
        for position in [0, (1 << KEY_BYTES_LOG) - 64, 1 << KEY_BYTES_LOG] {
            let (wire, mut plain) = (sealed(position), Vec::new());
            assert!(!wire.windows(7).any(|bytes| bytes == b"weights"));
            assert_eq!(cipher.open(position, wire[..].into()).unwrap().header, [1, 2, 3, 4, 5]);
            cipher.frame(wire.len()).skip(PREFIX_BYTES).append_to(&mut plain);
            assert_eq!(plain, PAYLOAD);
        }
    }

    #[test]
    fn a_frame_that_is_altered_moved_or_another_links_does_not_open() {
        let (mut cipher, wire) = (Cipher::new(&[7; 32]).unwrap(), sealed(64));
        for index in 0..wire.len() {
            let mut altered = wire.clone();
            altered[index] ^= 1;
            assert!(cipher.open(64, altered[..].into()).is_err(), "byte {index} is not covered");
        }
        assert!(cipher.open(128, wire[..].into()).is_err());
        assert!(Cipher::new(&[8; 32]).unwrap().open(64, wire[..].into()).is_err());
    }
}
