//! Typed calls between peers and between ranks.
