//! Where the letters of remote calls are sent and awaited.
