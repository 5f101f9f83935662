//! What an application can ask about its calls.
