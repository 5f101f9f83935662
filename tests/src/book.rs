//! Makes doctests of the Rust blocks in the README and the book.

macro_rules! pages {
    ($($name:ident)*) => {
        $(
            #[doc = include_str!(concat!("../../book/src/", stringify!($name), ".md"))]
            mod $name {}
        )*
    };
}

#[doc = include_str!("../../README.md")]
mod readme {}

pages!(failures gpus joining plans start tracing);
