//! Has the code of the manual's page on other crates compiled as doctests.

#[cfg(all(doctest, feature = "hyper", feature = "rustls", feature = "tokio"))]
#[doc = include_str!("../../docs/ecosystem.md")]
struct Ecosystem;
