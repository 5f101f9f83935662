//! TLS 1.3 between two ends that already share a secret.
//!
//! rustls has no pre-shared keys. So both ends derive one Ed25519 key pair from the secret, present it
//! as a raw public key (RFC 7250), and accept no other. Each signs the handshake with it, so a relay
//! can pass bytes on but cannot end the session at itself.

mod records;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::{fmt, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::{cipher_suite, kx_group, sign};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    ServerConfig, SignatureScheme, SupportedCipherSuite,
};
use tokio::io::{AsyncRead, AsyncWrite};
pub use tokio_rustls::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub(crate) use self::records::Records;

/// What precedes the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// An end's part in the handshake.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    /// The TLS client.
    Caller,
    /// The TLS server.
    Listener,
}

/// What both ends of a TLS session must hold.
pub struct TlsKey {
    provider: Arc<CryptoProvider>,
    key: Arc<CertifiedKey>,
    verifier: Arc<SameKey>,
}

impl TlsKey {
    /// `secret` must be unguessable, such as the output of a keyed hash.
    pub fn new(secret: &[u8; 32]) -> io::Result<Self> {
        // The fastest suite on any processor with AES instructions.
        Self::with_suite(secret, cipher_suite::TLS13_AES_128_GCM_SHA256)
    }

    fn with_suite(secret: &[u8; 32], suite: SupportedCipherSuite) -> io::Result<Self> {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, which only a provider with a heavier build has"
        )]
        let provider = CryptoProvider {
            cipher_suites: vec![suite],
            kx_groups: vec![kx_group::X25519],
            ..rustls::crypto::ring::default_provider()
        };
        let private =
            sign::any_eddsa_type(&[&PKCS8_PREFIX[..], secret].concat().into()).map_err(io::Error::other)?;
        let public =
            private.public_key().ok_or_else(|| io::Error::other("the TLS key has no public half"))?;
        let public = CertificateDer::from(public.to_vec());
        let verifier =
            SameKey { public: public.clone(), algorithms: provider.signature_verification_algorithms };
        let key = CertifiedKey::new(vec![public], private);
        Ok(Self { provider: provider.into(), key: key.into(), verifier: verifier.into() })
    }

    /// Runs the handshake. What is written to the result must be flushed.
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops `stream`, perhaps in the middle of the handshake.
    pub async fn start<S: AsyncRead + AsyncWrite + Unpin>(
        self,
        stream: S,
        side: Side,
    ) -> io::Result<TlsStream<S>> {
        // Boxed, so that a connection which is not encrypted does not carry room for a session.
        match side {
            Side::Caller => Box::pin(self.connect(stream)).await,
            Side::Listener => Box::pin(self.accept(stream)).await,
        }
    }

    async fn connect<S: AsyncRead + AsyncWrite + Unpin>(self, stream: S) -> io::Result<TlsStream<S>> {
        let mut config = ClientConfig::builder_with_provider(self.provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.key)));
        config.resumption = Resumption::disabled();
        // An address is not sent, as a name would be.
        let nameless = IpAddr::from(Ipv4Addr::UNSPECIFIED).into();
        Ok(TlsConnector::from(Arc::new(config)).connect(nameless, stream).await?.into())
    }

    async fn accept<S: AsyncRead + AsyncWrite + Unpin>(self, stream: S) -> io::Result<TlsStream<S>> {
        let mut config = ServerConfig::builder_with_provider(self.provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(self.verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.key)));
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(TlsAcceptor::from(Arc::new(config)).accept(stream).await?.into())
    }
}

impl fmt::Debug for TlsKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsKey").finish_non_exhaustive()
    }
}

/// Accepts a peer that signs with this end's own key.
#[derive(Debug)]
struct SameKey {
    public: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        if *presented == self.public { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// rustls asks these of both verifiers, through two traits.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.public[..].into(), signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}
