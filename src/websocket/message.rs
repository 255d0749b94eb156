//! What handlers get and write.

use bytes::Bytes;

/// A whole message. Strings convert into `Text`, and bytes into `Binary`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// A text message.
    Text(String),
    /// A binary message.
    Binary(Bytes),
    /// Writing this closes the channel behind it. Handlers never get one, so that passing on all
    /// that a peer sends cannot close another.
    Close(Box<Close>),
}

/// Why one side has closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Close {
    /// 1000 to 1003, 1007 to 1014, or 3000 to 4999. A Close with no code stands as 1005.
    pub code: u16,
    /// At most 123 bytes.
    pub reason: String,
}

impl Message {
    /// A [`Message::Close`]. Writing it fails unless it is within the bounds of [`Close`].
    pub fn close(code: u16, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::Close(Box::new(Close { code, reason }))
    }

    /// The text, the data, or the reason for a close.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Binary(data) => data,
            Self::Close(close) => close.reason.as_bytes(),
        }
    }

    /// The text of a text message.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }
}

macro_rules! convert {
    ($($from:ty => $variant:ident),+) => {$(
        impl From<$from> for Message {
            fn from(payload: $from) -> Self {
                Self::$variant(payload.into())
            }
        }
    )+};
}

convert!(String => Text, &str => Text, Bytes => Binary, Vec<u8> => Binary);
