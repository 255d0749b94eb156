//! Has the manual's code compiled as doctests, which needs all the features.

#[cfg(all(doctest, feature = "hyper", feature = "quinn", feature = "rustls"))]
#[cfg(all(feature = "sim", feature = "tokio-runtime", feature = "websocket"))]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/guide.md")]
    struct Guide;

    #[doc = include_str!("../../docs/operating.md")]
    struct Operating;

    #[doc = include_str!("../../docs/ecosystem.md")]
    struct Ecosystem;

    #[doc = include_str!("../../docs/from-tokio.md")]
    struct FromTokio;
}
