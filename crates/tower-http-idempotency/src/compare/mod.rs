//! Brings a request body into the form in which it is compared.
//!
//! Two bodies get the same form only if they say the same. Whatever two parsers could read
//! differently is compared as its bytes. Every byte made here is part of the stored format.

use std::borrow::Cow;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

mod json;
mod multipart;
#[cfg(test)]
mod tests;

/// How a body was read. It is compared too, so that forms of two kinds never collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Raw = 0,
    Json = 1,
    Multipart = 2,
    /// The content type and the bytes, since another boundary would give other parts.
    RawMultipart = 3,
    /// Made by the user's function.
    Custom = 4,
}

pub(crate) fn canonical<'a>(headers: &HeaderMap, body: &'a [u8]) -> (Kind, Cow<'a, [u8]>) {
    let mut values = headers.get_all(CONTENT_TYPE).iter();
    let (Some(value), None) = (values.next(), values.next()) else {
        return (Kind::Raw, body.into());
    };
    let media_type = MediaType::parse(value.as_bytes());
    if media_type.is_multipart() {
        match multipart::canonical(&media_type, body) {
            Some(parts) => (Kind::Multipart, parts.into()),
            // A header's value has no line feed.
            None => (
                Kind::RawMultipart,
                [value.as_bytes(), body].join(&b'\n').into(),
            ),
        }
    } else if let Some(json) = media_type
        .is_json()
        .then(|| json::canonical(body))
        .flatten()
    {
        (Kind::Json, json.into())
    } else {
        (Kind::Raw, body.into())
    }
}

/// A `Content-Type`. The `mime` crate refuses spellings that servers accept, and allocates.
struct MediaType<'a> {
    main: &'a [u8],
    sub: &'a [u8],
    parameters: &'a [u8],
}

impl<'a> MediaType<'a> {
    fn parse(value: &'a [u8]) -> Self {
        let (essence, parameters) = split(value, b';');
        let (main, sub) = split(essence, b'/');
        Self {
            main,
            sub,
            parameters,
        }
    }

    fn is_multipart(&self) -> bool {
        self.main.eq_ignore_ascii_case(b"multipart")
    }

    /// Under another charset, an escape and the bytes that it stands for in UTF-8 would differ.
    fn is_json(&self) -> bool {
        let suffix = self.sub.rsplit(|byte| *byte == b'+').next();
        suffix.is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"json"))
            && self.parameters().all(|(name, value)| {
                !name.eq_ignore_ascii_case(b"charset")
                    || value.eq_ignore_ascii_case(b"utf-8")
                    || value.eq_ignore_ascii_case(b"utf8")
            })
    }

    /// Names, and values without their quotes.
    fn parameters(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let parameters = self.parameters.split(|byte| *byte == b';');
        parameters.filter_map(|parameter| match split(parameter, b'=') {
            ([], []) => None,
            (name, [b'"', value @ .., b'"'] | value) => Some((name, value)),
        })
    }
}

/// What stands before and after the first `separator`, without the spaces around each.
fn split(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut halves = text.splitn(2, |byte| *byte == separator);
    let mut next = || halves.next().unwrap_or_default().trim_ascii();
    (next(), next())
}
