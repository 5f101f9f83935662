use rustls::Tls13CipherSuite;
use rustls::crypto::CipherSuiteCommon;
use tokio::io::{DuplexStream, duplex};

use super::*;

type Outcome = io::Result<TlsStream<DuplexStream>>;

async fn shake(caller: TlsKey, listener: TlsKey) -> (Outcome, Outcome) {
    let (near, far) = duplex(4096);
    tokio::join!(caller.start(near, Side::Caller), listener.start(far, Side::Listener))
}

fn key(byte: u8) -> TlsKey {
    TlsKey::new(&[byte; 32]).unwrap()
}

#[tokio::test]
async fn each_end_refuses_a_peer_that_cannot_sign_with_the_key() {
    assert!(matches!(shake(key(1), key(1)).await, (Ok(_), Ok(_))));
    let honest = key(1);
    // An impostor that trusts the honest end, and shows its own public key or a copy of the honest one.
    for shown in [&key(2).key.cert, &honest.key.cert] {
        let impostor =
            || TlsKey { key: CertifiedKey::new(shown.clone(), key(2).key.key.clone()).into(), ..key(1) };
        for refusal in [shake(key(1), impostor()).await.0, shake(impostor(), key(1)).await.1] {
            let refusal = refusal.unwrap_err().to_string();
            assert!(refusal.contains("invalid peer certificate"), "{refusal}");
        }
    }
}

#[tokio::test]
async fn keys_are_renewed_at_the_limit_though_the_reader_never_writes() {
    const LIMIT: usize = 8;
    const RECORDS: usize = 100 * LIMIT;
    /// A record's header, a handshake message of one byte, the content type and the tag.
    const KEY_UPDATE_BYTES: usize = 5 + 5 + 1 + 16;
    let usual = cipher_suite::TLS13_AES_128_GCM_SHA256.tls13().unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: LIMIT as u64, ..usual.common };
    let suite = SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite { common, ..*usual })));
    let key = || TlsKey::with_suite(&[1; 32], suite).unwrap();
    let (caller, listener) = shake(key(), key()).await;
    let [mut a, mut b] = [caller, listener].map(|stream| Records::take_from(stream.unwrap()).unwrap().1);

    for _ in 0..2 {
        let mut wire = Vec::new();
        for number in 0..RECORDS {
            a.seal(&[], &[number as u8], &mut wire).unwrap();
        }
        let updates = (wire.len() - RECORDS * (5 + 1 + 1 + 16)) / KEY_UPDATE_BYTES;
        assert!(updates >= RECORDS / (LIMIT + 1), "{updates} key updates");
        let (mut unread, mut opened) = (&wire[..], [0; RECORDS]);
        assert_eq!(b.open(&mut opened, |target| io::Read::read(&mut unread, target)).unwrap(), RECORDS);
        assert_eq!(opened, std::array::from_fn(|number| number as u8));
        std::mem::swap(&mut a, &mut b);
    }
}
